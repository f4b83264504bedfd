"""Runs cases: places them, hands their phases to the pool, and has them judged."""

from __future__ import annotations

import platform
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from pathlib import Path

import sameloss
from sameloss.common.errors import BuildError, UsageError, require
from sameloss.common.spec.device import names_of
from sameloss.common.spec.phase import Phase
from sameloss.common.spec.scenario import Case, Identical
from sameloss.suite.backend import FRAMEWORK_OF
from sameloss.suite.launch import shortage, slurm
from sameloss.suite.launch.installation import Installation
from sameloss.suite.launch.pool import Archived, PhaseRequest, PhaseResult, Pool
from sameloss.suite.report.outputs import DEFAULT_OUT
from sameloss.suite.report.text import counted
from sameloss.suite.results import Result, Run
from sameloss.suite.run import expectations_file
from sameloss.suite.run.artifacts import keep, with_logs
from sameloss.suite.run.expectations import reconcile, workaround_links
from sameloss.suite.run.judging import result_of
from sameloss.suite.run.placement import Placement, place
from sameloss.suite.settings import Settings

FAILED_SKIP = "Skipped under --fail-on-skip: "


@dataclass(frozen=True)
class _Started:
    case: Case
    device: str
    notes: tuple[str, ...]
    futures: dict[PhaseRequest, Future[PhaseResult]]


def failed_skip(result: Result) -> Result:
    """What `--fail-on-skip` makes of a skip."""
    return replace(result, status="fail", message=f"{FAILED_SKIP}{result.message}")


class Runner:
    """Runs cases in a `with` block. Keeps the files of failed cases, or of all, under `out`."""

    def __init__(
        self,
        settings: Settings,
        packages: Iterable[str],
        out: Path | None,
        keep_all: bool = False,
        archived: Mapping[Phase, Archived] | None = None,
    ) -> None:
        require(sys.platform == "linux", "the cases run on Linux only")
        self.settings, self.out, self.keep_all = settings, out, keep_all
        self.setup_seconds = self.work_seconds = 0.0
        self.artifact_error = ""  # why the files of some case could not be kept
        self._began = time.monotonic()
        self._expectations = expectations_file.load(settings.expectations)
        shared = None
        if settings.launcher == "slurm":
            slurm.require_allocation()
            shared = (out or settings.out or DEFAULT_OUT).resolve()  # every node must see it
            shared.mkdir(parents=True, exist_ok=True)
        with shortage.named(shared or Path(tempfile.gettempdir())):
            self.scratch = Path(tempfile.mkdtemp(prefix="sameloss-", dir=shared)).resolve()
        self._started: dict[str, _Started | Result] = {}
        self.installations: dict[str, Installation] = {}
        self._pool = Pool(settings, self.installations, self.scratch, archived)
        try:
            with shortage.named(self.scratch):
                (library := self.scratch / "lib").mkdir()
                (library / "sameloss").symlink_to(Path(sameloss.__file__).resolve().parent)
            for package in packages:
                self._install(package)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.close()
        for installation in self.installations.values():
            installation.hang_up()
        for installation in self.installations.values():
            installation.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def require_what_was_asked_for(self, all_frameworks: bool = False) -> None:
        """A framework or a device that the user named must be there, and none may be too old."""
        for package, installation in self.installations.items():
            findings = installation.findings
            lacked = findings.lacks or package
            named = lacked == self.settings.framework or self.settings.chosen_python(lacked)
            if lack := findings.outdated or ((named or all_frameworks) and findings.missing):
                raise BuildError(lack)
        wanted = self.settings.device
        found = ["cpu", *sorted({d.kind for i in self.installations.values() for d in i.devices})]
        if wanted not in ("auto", *found):
            raise BuildError(
                f"--device {wanted}, but no framework sees {'a GPU' if wanted == 'gpu' else 'one'}."
                f" The kinds found are: {', '.join(found)}. `sameloss doctor` says more"
            )

    def environment(self) -> dict[str, str]:
        found = {"sameloss": sameloss.__version__, "python": platform.python_version()}
        found["platform"] = f"{platform.system()} {platform.machine()}"
        for package in (name for name in FRAMEWORK_OF if name in self.installations):
            installation = self.installations[package]
            findings, version = installation.findings, installation.versions[package]
            if findings.version:
                first = found.setdefault(installation.framework, findings.version)
                if first != findings.version:  # a library's interpreter has another build
                    found[f"{package} {installation.framework}"] = findings.version
            found[package] = version or ("missing" if findings.missing else "broken")
            if findings.python not in ("", found["python"]):
                found[f"{package} python"] = findings.python
            if devices := installation.devices:
                found[f"{installation.framework} {devices[0].kind}s"] = names_of(devices)
        found["launcher"] = self.settings.launcher
        if self.settings.no_workarounds:
            found["workarounds"] = "off"
        found["seed"] = "default" if self.settings.seed is None else str(self.settings.seed)
        return found

    def account_for(self, run: Run) -> None:
        """Add what is known only at the end: the devices that ran, and the time taken."""
        for name in ("device", "transport"):
            used = {part for r in run.results for part in getattr(r, name).split(", ") if part}
            run.environment[name] = ", ".join(sorted(used)) or "none"
        run.seconds = round(time.monotonic() - self._began, 2)
        run.work_seconds = round(self.work_seconds, 2)

    def run(self, cases: Iterable[Case]) -> Iterator[Result]:
        """Yield results as they come. Cases with the most ranks start first, so none ends alone."""
        waiting = sorted(cases, key=lambda case: -max(p.layout.world for p in case.scenario.phases))
        for case in waiting:
            self.start(case)
        while waiting:
            ready = {case.id: case for case in self.ready(waiting)}
            waiting = [case for case in waiting if case.id not in ready]
            yield from map(self.result, ready.values())

    def ready(self, started: Sequence[Case]) -> list[Case]:
        """Wait until some of these cases have run all their phases, and return those."""
        while True:
            pending = {case.id: self._pending(case) for case in started}
            if ready := [case for case in started if not pending[case.id]]:
                return ready
            wait({f for futures in pending.values() for f in futures}, None, FIRST_COMPLETED)

    def place(self, case: Case) -> Placement | Result:
        for package in case.packages:
            self._install(package)
        return place(case, self.settings, self.installations, self._pool)

    def sharing_hint(self, cases: Iterable[Case]) -> str | None:
        """What `--share-devices` would do for these cases, if anything."""
        settings = replace(self.settings, share_devices=True)
        pool = Pool(settings, self.installations, self.scratch)

        def has_device(placement: Placement | Result) -> bool:
            return isinstance(placement, Placement) and placement.device != "cpu"

        gained = sum(
            has_device(place(case, settings, self.installations, pool))
            and not has_device(self.place(case))
            for case in cases
        )
        hint = "Too few devices for {}: --share-devices puts several ranks on one."
        return hint.format(counted(gained, "case")) if gained else None

    def ahead(self, phase: Phase) -> PhaseResult:
        """Run a phase on CPU before the cases that need it. They then share its result."""
        self._install(phase.package)
        return self._pool.submit(PhaseRequest(phase)).result()

    def start(self, case: Case) -> None:
        if case.id in self._started:
            return
        if self.settings.seed is not None:
            case = replace(case, scenario=case.scenario.bound(seed=self.settings.seed))
        placement = self.place(case)
        if isinstance(placement, Result):
            self._started[case.id] = placement
            return
        device, notes = placement
        requests = [
            PhaseRequest(phase, device, case.plant, case.timeout) for phase in case.scenario.phases
        ]
        if device != "cpu":
            exact = (c.expected for c in case.scenario.checks if isinstance(c, Identical))
            requests += [
                PhaseRequest(phase, device, case.plant, case.timeout, True)
                for phase in dict.fromkeys(exact)
            ]
        futures = {request: self._pool.submit(request) for request in requests}
        self._started[case.id] = _Started(case, device, notes, futures)

    def result(self, case: Case, keep: bool = True) -> Result:
        """Wait for the case and judge it. Without `keep`, even a failure leaves no files."""
        self.start(case)
        started = self._started.pop(case.id)
        if isinstance(started, Result):
            return self._reconciled(case, started) if started.status == "skip" else started
        self._pool.hurry(list(started.futures))
        done = {request: future.result() for request, future in started.futures.items()}
        runs, twins = ([done[r] for r in done if r.twin == twin] for twin in (False, True))
        try:
            result = result_of(started.case, runs, twins, started.device)
            histories = {request: done[request].history for request in done}
        except Exception as error:  # one case must not end the whole run
            reason = error if isinstance(error, UsageError) else traceback.format_exc()
            result = Result.of(case, "error", message=f"It cannot be judged: {reason}")
            histories = {}
        result = replace(result, notes=(*case.notes, *started.notes, *result.notes))
        result = self._reconciled(case, result)
        result = self._kept(result, [*runs, *twins]) if keep else result
        for request in done:
            if self._pool.release(request) and request in histories:
                self.setup_seconds += histories[request].setup_seconds
                self.work_seconds += histories[request].work_seconds
        return result

    def _reconciled(self, case: Case, result: Result) -> Result:
        # With a planted fault, a failure means "caught", so a skip must not become a failure.
        if result.status == "skip" and self.settings.fail_on_skip and not case.plant:
            result = replace(failed_skip(result), repeat=case.repeat)
        used = (self.installations[package].versions for package in case.packages)
        versions = {name: version for each in used for name, version in each.items()}
        links = workaround_links(self._expectations, result, versions)
        result = replace(result, workaround_links=links)
        return reconcile(self._expectations, case, result, versions)

    def _kept(self, result: Result, runs: list[PhaseResult]) -> Result:
        result = with_logs(result, runs)
        try:
            return keep(result, runs, self.out, self.keep_all) if self.out else result
        except UsageError as error:  # the verdict is still reported
            self.artifact_error = self.artifact_error or str(error)
            return replace(result, notes=(*result.notes, f"Its files were not kept: {error}."))

    def _install(self, package: str) -> None:
        if package in self.installations:
            return
        python, wants_devices = self.settings.python(package), self.settings.device != "cpu"
        try:
            self.installations[package] = Installation(package, python, self.scratch, wants_devices)
        except OSError as error:
            raise UsageError(f"{python} cannot be run: {error.strerror}") from None

    def _pending(self, case: Case) -> list[Future[PhaseResult]]:
        started = self._started[case.id]
        futures = () if isinstance(started, Result) else started.futures.values()
        return [future for future in futures if not future.done()]
