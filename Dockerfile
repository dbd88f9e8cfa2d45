FROM python:3.14-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY app app
COPY kernels kernels
COPY migrations migrations
RUN python -m venv /opt/warmfm && /opt/warmfm/bin/pip install --no-cache-dir .

FROM python:3.14-slim
RUN useradd --create-home --uid 10001 warmfm && install -d -o warmfm -g warmfm /data
COPY --from=build /opt/warmfm /opt/warmfm
# Compiled kernels, the text model and the Postgres binaries are cached on the volume.
ENV PATH=/opt/warmfm/bin:$PATH WARMFM_DATA_DIR=/data XDG_CACHE_HOME=/data/cache
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["warmfm"]
CMD ["serve", "--host", "0.0.0.0"]
