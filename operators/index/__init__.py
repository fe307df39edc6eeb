"""Retrieval: filters, int8 mixture-of-experts scoring, and the exact top k from the blocks that can win."""

from adloom.operators.index.ad_index import AdIndex as AdIndex
from adloom.operators.index.ad_index import AdScore as AdScore
from adloom.operators.index.device import resolve_device as resolve_device
from adloom.operators.index.embeddings import Embeddings as Embeddings
from adloom.operators.index.filters import Filter as Filter
from adloom.operators.index.filters import Reason as Reason
from adloom.operators.index.filters import StandingFilter as StandingFilter
from adloom.operators.index.filters import Subject as Subject
from adloom.operators.index.layout import Found as Found
from adloom.operators.index.search import Search as Search
