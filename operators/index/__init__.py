"""Retrieval: targeting, int8 mixture-of-experts scoring and top k, in one pass over the ads."""

from adloom.operators.index.ad_index import AdIndex as AdIndex
from adloom.operators.index.ad_index import AdScore as AdScore
from adloom.operators.index.device import resolve_device as resolve_device
from adloom.operators.index.embeddings import Embeddings as Embeddings
from adloom.operators.index.layout import Found as Found
from adloom.operators.index.search import Search as Search
