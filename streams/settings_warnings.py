"""Settings that are allowed, but whose effect would otherwise go unnoticed."""

from collections.abc import Iterator

from adloom.schemas.decisions import Signer
from adloom.schemas.settings import Settings
from adloom.storage.data_dir import Storage
from adloom.storage.experiments import trials_at
from adloom.storage.releases import Releases

_LOST = {
    **dict.fromkeys(["ad", "candidate"], "Features and models that were built on it lose that input"),
    "context": "Targeting that tests it no longer matches, so a `not` lets everyone in; send those ads again",
}


def settings_warnings(settings: Settings) -> Iterator[str]:
    """What to tell whoever starts a worker with these settings."""
    if not Signer.from_settings(settings).has_key:
        yield "There is no signing key, so nothing is charged and no budget holds; set ADLOOM_AUCTION_KEY."
    releases = Releases(Storage(settings))
    for key, (value, name) in trials_at(releases, "experiments").promoted_settings().items():
        if value != (own := getattr(settings.auction, key)):
            yield (
                f"auction.{key} is {value}, as promoted from the experiment {name}, and not the settings' "
                f"{own}. Write it in adloom.toml too, or take it back with `adloom experiments stop {name}`."
            )
    if (last := releases.latest("settings")) is None:
        return
    declared = settings.attributes.model_dump(mode="json")
    for section, attributes in last.body["attributes"].items():
        for name, was in attributes.items():
            if (now := declared.get(section, {}).get(name, "not declared")) != was:
                yield f"attributes.{section}.{name} was {was} and is now {now}. {_LOST[section]}."
