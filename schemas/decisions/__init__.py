"""Decision ids: tokens that tie an event to the request, the ad and the price behind it."""

from adloom.schemas.decisions.keys import new_key
from adloom.schemas.decisions.payload import Decision
from adloom.schemas.decisions.signer import DecisionStatus, Signer

__all__ = ["Decision", "DecisionStatus", "Signer", "new_key"]
