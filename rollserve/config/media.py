"""The settings for images and sound in chats."""

import json
import re
from dataclasses import dataclass
from typing import Any

from rollserve.config import kinds
from rollserve.config.schema import Settings, built_in

DEFAULT_MEDIA_LIMIT = 16


def _limits(text: str) -> dict[str, int]:
    """vLLM has written this as `image=2,video=0`, as JSON, and as JSON with a `count` for each kind."""
    given = json.loads(text) if text.startswith("{") else dict(item.split("=") for item in text.split(","))
    counts = {kind: each.get("count") if isinstance(each, dict) else each for kind, each in given.items()}
    return {kind.strip(): kinds.integer(0).parse(str(count).strip()) for kind, count in counts.items()}


def _hosts(text: str) -> tuple[str, ...]:
    hosts = tuple(re.findall(r"""[^][\s,"']+""", text.lower()))
    if any("/" in host for host in hosts):
        raise ValueError
    return hosts


_LIMITS = kinds.Kind('a list such as image=2,audio=0, or {"image": 2}', _limits)
_HOSTS = kinds.Kind("a list of host names, with commas", _hosts)


@dataclass(frozen=True, kw_only=True)
class MediaSettings(Settings):
    media_limits: dict[str, int] | None = built_in(
        "option.limit_mm_per_prompt",
        _LIMITS,
        None,
        "Most [images and sounds](chat.md#images-and-sound) in a prompt (default: 16 of each)",
    )
    media_hosts: tuple[str, ...] | None = built_in(
        "option.allowed_media_domains", _HOSTS, None, "Hosts from which a request's URLs are fetched"
    )
    processor_options: dict[str, Any] | None = built_in(
        "option.mm_processor_kwargs", kinds.JSON_OBJECT, None, "Keywords for the model's processor"
    )

    def media_limit(self, kind: str) -> int:
        return (self.media_limits or {}).get(kind, DEFAULT_MEDIA_LIMIT)
