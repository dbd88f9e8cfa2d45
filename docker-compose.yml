# Set POSTGRES_PASSWORD and WARMFM_ADMIN_KEY first, in the environment or in a .env file.
# `openssl rand -hex 24` makes a good value for each.

x-environment: &environment
  WARMFM_DATABASE_URL: postgresql://warmfm@postgres/warmfm
  # Kept out of the URL, where some characters would need escaping.
  PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a long random text}

x-warmfm: &warmfm
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  # The API and the trainer share snapshots, which also outlive their containers.
  volumes:
    - data:/data
  depends_on:
    postgres:
      condition: service_healthy

services:
  postgres:
    image: postgres:18
    # Parallel queries and vacuum can exhaust Docker's default /dev/shm of 64 MB.
    shm_size: 1gb
    # Failed statements and error details would write user ids to the log.
    command: ["postgres", "-c", "log_error_verbosity=terse", "-c", "log_min_error_statement=panic"]
    restart: unless-stopped
    environment:
      POSTGRES_USER: warmfm
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a long random text}
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      # Over TCP, because the server that sets up a new volume listens on a socket only.
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "warmfm"]
      interval: 2s
      retries: 30

  api:
    <<: *warmfm
    command: ["serve", "--host", "0.0.0.0", "--no-trainer"]
    environment:
      <<: *environment
      WARMFM_ADMIN_KEY: ${WARMFM_ADMIN_KEY:?set it to a long random text}
    ports:
      - 127.0.0.1:8000:8000
    healthcheck:
      test: ["CMD", "python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/readyz', trust_env=False).raise_for_status()"]
      interval: 10s
      start_period: 2m

  trainer:
    <<: *warmfm
    command: ["trainer"]
    environment: *environment

volumes:
  data:
  postgres:
