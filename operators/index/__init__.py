"""Retrieval: targeting, int8 mixture-of-experts scoring and top k, in one pass over the ads."""

from adloom.operators.index.ad_index import AdIndex, AdScore
from adloom.operators.index.device import resolve_device
from adloom.operators.index.embeddings import Embeddings as Prepared
from adloom.operators.index.layout import Found
from adloom.operators.index.search import Search

__all__ = ["AdIndex", "AdScore", "Found", "Prepared", "Search", "resolve_device"]
