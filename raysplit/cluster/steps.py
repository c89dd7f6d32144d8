"""Ray Data's row-wise steps, as plain descriptions that are read off the operators of a data set's plan."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raysplit.cluster import compat

_WITH_A_FUNCTION = {"Filter": "filter", "MapRows": "map", "FlatMap": "flat_map", "MapBatches": "map_batches"}


class RayStep(NamedTuple):
    kind: str  # the name of Ray's method; or "where" and "project" for its expressions, or "sample"
    name: str
    function: Any  # the user's function, class or expression
    resources: Mapping[str, Any]  # keywords that make `map_batches` run where the step would have
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}
    constructor_args: Sequence[Any] = ()
    constructor_kwargs: Mapping[str, Any] = {}
    batch_size: int | None = None
    batch_format: str | None = None

    @property
    def is_a_class(self) -> bool:
        return inspect.isclass(self.function)

    @property
    def keeps_the_count(self) -> bool:
        return self.kind in ("map", "project")

    @property
    def only_drops_rows(self) -> bool:
        return self.kind in ("filter", "where", "sample")

    @property
    def is_unseeded(self) -> bool:
        return self.kind == "sample" and self.args[1] is None


def step_of(operator: Any) -> RayStep | None:
    """Returns None for a step that raysplit cannot run itself, and so cannot follow rows through."""
    kind = type(operator).__name__
    if kind not in ("Project", *_WITH_A_FUNCTION):
        return None
    resources = {"compute": operator.compute, **operator.ray_remote_args}
    if operator.ray_remote_args_fn:
        resources["ray_remote_args_fn"] = operator.ray_remote_args_fn
    if kind == "Project":
        has_actors = type(operator.compute).__name__ == "ActorPoolStrategy"
        return None if has_actors else RayStep("project", kind, compat.projection(operator), resources)
    if operator.fn is None:
        return RayStep("where", kind, operator.predicate_expr, resources)
    if is_random_sample(operator):
        return _sample(operator, resources)
    if _is_asynchronous(operator.fn) or is_random_split(operator):
        return None
    batch_size = getattr(operator, "batch_size", None)
    return RayStep(
        kind=_WITH_A_FUNCTION[kind],
        name=operator.name,
        function=operator.fn,
        resources=resources,
        args=tuple(operator.fn_args or ()),
        kwargs=operator.fn_kwargs or {},
        constructor_args=tuple(operator.fn_constructor_args or ()),
        constructor_kwargs=operator.fn_constructor_kwargs or {},
        batch_size=batch_size if isinstance(batch_size, int) else None,
        batch_format=getattr(operator, "batch_format", None),
    )


def is_random_sample(operator: Any) -> bool:
    return _function_name(operator).startswith("Dataset.random_sample.")


def is_random_split(operator: Any) -> bool:
    return _function_name(operator) == "Dataset.streaming_train_test_split.<locals>.random_split"


def _function_name(operator: Any) -> str:
    return getattr(getattr(operator, "fn", None), "__qualname__", "")


def _sample(operator: Any, resources: Mapping[str, Any]) -> RayStep | None:
    seeding = operator.fn_args[0]
    if getattr(seeding, "reseed_after_execution", False):
        return None
    fraction = inspect.getclosurevars(operator.fn).nonlocals["fraction"]
    return RayStep("sample", "random_sample", None, resources, args=(fraction, getattr(seeding, "seed", seeding)))


def _is_asynchronous(function: Any) -> bool:
    called = function.__call__ if inspect.isclass(function) else function
    return inspect.iscoroutinefunction(called) or inspect.isasyncgenfunction(called)
