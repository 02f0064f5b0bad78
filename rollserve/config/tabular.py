"""The settings of DJL's scikit-learn and XGBoost handlers."""

from dataclasses import dataclass

from rollserve.config.kinds import BOOLEAN, TEXT
from rollserve.config.schema import Settings, built_in


@dataclass(frozen=True, kw_only=True)
class TabularSettings(Settings):
    model_format: str | None = built_in(
        "option.model_format", TEXT, None, "Format of a tabular model's file (default: `skops`, or `json` for XGBoost)"
    )
    skops_trusted_types: str | None = built_in(
        "option.skops_trusted_types", TEXT, None, "Types that a skops file may hold, separated by commas"
    )
    trust_insecure_model_files: bool = built_in(
        "option.trust_insecure_model_files", BOOLEAN, False, "Load a tabular model in a format that can run code"
    )
    default_accept: str = built_in(
        "option.default_accept", TEXT, "application/json", "A tabular model's reply type, if a request names none"
    )
