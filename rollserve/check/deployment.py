"""The checks that the front-end makes: settings, locations and devices. A probe makes the rest, for each model."""

import dataclasses
import os
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rollserve.check.findings import ProbeRequest, Recorder, Report, Section, UncheckedError
from rollserve.check.launch import run_probe
from rollserve.config.deployment import Deployment, Flags, load_deployment
from rollserve.config.effective import effective_settings
from rollserve.config.model import ModelConfig
from rollserve.config.secrets import shown_location
from rollserve.config.specs import ModelSpec
from rollserve.frontend.fleet.placement import Devices, Placer
from rollserve.frontend.http.listener import tls_context
from rollserve.frontend.http.tracing import tracer_for
from rollserve.host import Host
from rollserve.sources.outline import outline_folder, too_large


@dataclass(frozen=True)
class _Placed:
    section: Section
    config: ModelConfig
    groups: list[Devices]
    is_outline: bool


def check_deployment(flags: Flags, environ: Mapping[str, str], host: Host, *, may_install: bool = False) -> Report:
    report = Report(Section("server"))
    notes, placed = Recorder(report.server.findings.append), None
    with notes.recording("settings"):
        deployment = load_deployment(flags, environ, has_gpus=bool(host.gpus))
        placer, server, placed = Placer(host, environ), deployment.server, list[_Placed]()
    if placed is None:
        return report
    report.server.settings = effective_settings(server)
    for note in server.warnings:
        notes.add("warning", "settings", note)
    with notes.recording("tls"):
        if tls_context(server):
            notes.ok("the certificate and its key load")
    with notes.recording("tracing"):
        if tracer_for(server):
            notes.ok("OpenTelemetry is installed; the collector was not contacted")
    if server.download_dir:
        os.environ["SERVING_DOWNLOAD_DIR"] = str(Path(server.download_dir).absolute())
    if not deployment.specs:
        notes.add("ok", "models", "none is loaded at start-up")
    with tempfile.TemporaryDirectory(prefix="rollserve-check-") as scratch:
        for spec in deployment.specs:
            report.models.append(section := Section(":".join(filter(None, [spec.name, spec.version]))))
            notes = Recorder(section.findings.append)
            with notes.recording("access"):
                placed.append(_place(spec, section, notes, deployment, placer, scratch))
        _probe_each(placed, placer, scratch, may_install=may_install)
    return report


def _place(
    spec: ModelSpec, section: Section, notes: Recorder, deployment: Deployment, placer: Placer, scratch: str
) -> _Placed:
    if remote := spec.remote:
        folder = outline_folder(remote, Path(tempfile.mkdtemp(dir=scratch)), lambda _: None)
        if folder is None:
            raise UncheckedError(too_large(remote))
        notes.ok(f"{shown_location(remote)} can be read")
        spec = dataclasses.replace(spec, folder=folder, remote=None)

    notes.begin("settings")
    config = deployment.configure(spec)
    settings = config.settings
    section.settings = effective_settings(settings)
    for note in config.warnings:
        notes.add("warning", "settings", note)

    notes.begin("devices")
    groups = placer.groups(settings)
    noun = "workers" if settings.min_workers > 1 else "worker"
    notes.ok(f"{settings.min_workers} {noun} on {' and on '.join(map(_name, groups))}")
    return _Placed(section, config, groups, is_outline=bool(spec.folder and spec.folder.is_relative_to(scratch)))


def _probe_each(models: list[_Placed], placer: Placer, scratch: str, *, may_install: bool) -> None:
    """One after another, so that each sees the memory that is really free, less what those before it will take."""
    all_workers = [
        group for model in models for group in model.groups for _ in range(model.config.settings.most_workers)
    ]
    taken: Counter[str] = Counter()
    for model in models:
        first = model.groups[0]
        request = ProbeRequest(
            model=model.config,
            placement=placer.place(first, all_workers),
            num_workers=model.config.settings.min_workers,
            reserved_bytes=sum(taken[device] for device in first or ("",)),
            is_outline=model.is_outline,
            may_install=may_install,
            scratch=tempfile.mkdtemp(dir=scratch),
        )
        model.section.findings += run_probe(request)
        claimed = sum(finding.claimed_bytes for finding in model.section.findings)
        for group in model.groups:
            taken.update(dict.fromkeys(group or ("",), claimed // max(1, len(group))))


def _name(group: Devices) -> str:
    return f"{'devices' if len(group) > 1 else 'device'} {'+'.join(group)}" if group else "the CPU"
