"""Erasing users from all that adloom stores."""

from adloom.offline.erasure.forgetting import forget
from adloom.offline.erasure.receipt import ErasureReceipt, Remnant

__all__ = ["ErasureReceipt", "Remnant", "forget"]
