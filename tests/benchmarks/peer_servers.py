"""Baseline servers: FastAPI around LightFM or NumPy, and an empty endpoint."""

import sys

import numpy as np
import scipy.sparse as sp
import uvicorn
from fastapi import FastAPI
from lightfm import LightFM

from tests.benchmarks.synthetic_data import SyntheticDataset


def run_server(port, spec):
    events = spec.generate_events()
    shape = spec.users, spec.items
    seen = sp.csr_matrix((np.ones(len(events)), (events.user_id, events.item_id)), shape)
    model = LightFM(no_components=64, loss="warp").fit(seen.tocoo())
    items = np.arange(spec.items, dtype=np.int32)
    app = FastAPI()

    def select_top_items(user, scores):
        scores[seen.indices[seen.indptr[user] : seen.indptr[user + 1]]] = -np.inf
        top = np.argpartition(scores, -10)[-10:]
        top = top[np.argsort(-scores[top])]
        return {"items": [{"id": str(item), "score": float(scores[item])} for item in top]}

    @app.get("/empty")
    async def get_empty_response():
        return {}

    @app.get("/lightfm")
    async def recommend_with_lightfm(user_id: int):
        return select_top_items(user_id, model.predict(user_id, items))

    @app.get("/numpy")
    async def recommend_with_numpy(user_id: int):
        scores = model.item_embeddings @ model.user_embeddings[user_id] + model.item_biases
        return select_top_items(user_id, scores)

    uvicorn.run(app, port=port, log_level="error")


def main():
    port, *sizes = map(int, sys.argv[1:])
    run_server(port, SyntheticDataset(*sizes))
