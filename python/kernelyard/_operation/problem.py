"""An operation at one shape: serves the calls that are timed, or that come with a trial."""

from collections.abc import Callable, Hashable
from typing import Any

from .. import _log, _native
from .._function import describe_failure
from .._selection import Candidate, Selection, read_selection
from .._watch import Binding
from .form import Call
from .registration import Registration, Runner, Variant
from .timing import JobTimer, refuse_timing, run_timing
from .trials import FirstRun, Trials

Usual = tuple[int, Callable[..., Any], list[Binding]]
"""The id of the variant that served last, its function, and the names that it calls code by."""

NO_VARIANT = 0


class Problem:
    def __init__(
        self,
        signature: Registration,
        sizes: tuple[int, ...],
        runner: Callable[[Call], Runner],
        first_runs: dict[Hashable, FirstRun],
    ) -> None:
        """Problems that share `first_runs` share their variants' compiles."""
        self.signature = signature
        self.selector = signature.selector(sizes)
        self.choose = self.selector.choose
        self.usual: Usual = NO_VARIANT, signature.reference.call, []
        self._sizes = sizes
        self._runner = runner
        self._first_runs = first_runs
        self._timer: JobTimer | None = None

    def serve(self, launch: _native.Launch, args: Any, kwargs: Any) -> Any:
        if _log.pending_warnings:
            _log.warn()
        signature, device = self.signature, self.signature.device
        may_learn = not device.is_capturing()
        if may_learn:
            device.report_finished()
            if offered := signature.variant(launch.offered()):
                self._start_trial(launch, offered, args, kwargs)

        usual, call, _ = self.usual
        if launch.id != usual:
            variant = signature.variant_of(launch)
            first = None if variant is None else self._first_run(variant, may_learn, args, kwargs)
            if first and first.failure is not None:
                launch.reject(first.failure)
            if variant is None or first is None or first.failure is not None:
                return signature.reference.call(*args, **kwargs)
            call = variant.call if variant.is_reference else signature.serving(variant, self._sizes)
            self.usual = launch.id, call, variant.bindings + signature.reference.bindings

        try:
            if launch.is_timed and may_learn and (timed := signature.timed(call)):
                self._timer = self._timer or JobTimer(signature)
                return self._timer.run(launch, timed, args, kwargs)
            result = call(*args, **kwargs)
        except Exception as error:
            return self.recover(error, launch.id, call, args, kwargs)
        launch.report(None)
        return result

    def recover(
        self, error: Exception, served: int, call: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """After a serving variant has raised an error, rejects it if the fault is its own."""
        reference = self.signature.reference.call
        if call is reference or isinstance(error, self.signature.device.out_of_memory):
            raise error
        if self.signature.is_callers_fault(error):
            raise error
        # Written arguments may be half changed, so then the call cannot be made again.
        result = reference(*args, **kwargs) if self.signature.is_repeatable else None
        launch = self.choose(NO_VARIANT)
        if launch is not None and launch.id == served:
            launch.reject(describe_failure(error))
        if not self.signature.is_repeatable:
            raise error
        return result

    def explain(self) -> Selection:
        if not self.signature.device.is_capturing():
            self.signature.device.report_finished()
        return read_selection(self.selector.explain())

    def _first_run(
        self, variant: Variant, may_start: bool, args: Any, kwargs: Any
    ) -> FirstRun | None:
        """How the variant's first run at such sizes went. `None` until it has ended."""
        if variant.is_reference:
            return FirstRun(0.0)
        first = self._first_runs.get(self.signature.compile_key(variant, self._sizes))
        if first is not None and (first.seconds is not None or first.failure is not None):
            return first
        if may_start:
            trials = Trials(self.signature, self._sizes, self._runner((args, kwargs)))
            trials.start_first_run(variant, self._first_runs)
        return None

    def _start_trial(
        self, launch: _native.Launch, variant: Variant, args: Any, kwargs: Any
    ) -> None:
        first = self._first_run(variant, True, args, kwargs)
        if first is None or (first.failure is None and self.signature.puts_off_trial(args)):
            return
        if (trial := self.selector.take_trial(launch)) is None:
            return
        signature, runner = self.signature, self._runner((args, kwargs))
        if not trial.is_timing:
            Trials(signature, self._sizes, runner).start_comparison(trial)
        elif first.failure is not None:
            refuse_timing(trial, first.failure)
        else:
            controls = (signature.variant(run.variant()) for run in trial.job_runs()[:-1])
            variants = [it if it and self._has_run(it) else None for it in controls]
            run_timing(trial, signature, runner, [*variants, variant], first.seconds or 0)

    def _has_run(self, variant: Variant) -> bool:
        first = self._first_run(variant, False, (), {})
        return first is not None and first.failure is None


class ReferenceOnly:
    """Takes the place of a problem, for calls that no candidate may serve."""

    def __init__(self, name: str, call: Callable[..., Any], why: str) -> None:
        self.usual: Usual = NO_VARIANT, call, []
        self._name = name
        self._why = why

    def choose(self, usual: int) -> None:
        return None

    def recover(self, error: Exception, *_: Any) -> Any:
        raise error

    def explain(self) -> Selection:
        chosen = Candidate("the caller's device", self._name, 1, {}, None, 0, "reference", None)
        why = f"only the reference can serve, since {self._why}"
        return Selection(chosen, (), "reference", why, 0.0, False)
