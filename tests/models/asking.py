"""One request to a model, from Arrow tables."""

import numpy as np

from adloom.models.interface import Requests
from adloom.schemas.rows import ArrowRows


def query(model, request):
    (found,) = model.queries(Requests(ArrowRows(request)))
    return found


def rank(model, request, candidates):
    return model.rank(Requests(ArrowRows(request)), ArrowRows(candidates), np.array([len(candidates)]))
