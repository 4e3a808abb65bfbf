"""Work that dbt repeats for node after node of a whole parse, done once."""

from __future__ import annotations

import functools
import hashlib
from typing import Any

# A project's one-off templates must not fill the pod's memory.
_MAX_TEMPLATES = 1000


@functools.cache
def remember_repeats() -> None:
    _remember_valid()
    _remember_compiled()


def _remember_valid() -> None:
    """dbt checks a node's config against a JSON schema three times, and most nodes share theirs."""
    from dbt_common.dataclass_schema import dbtClassMixin

    validate = vars(dbtClassMixin)["validate"].__func__
    valid: set[tuple[type, bytes]] = set()

    def validate_once(cls: type, data: Any) -> None:
        # Unlike ==, repr tells 1 from True.
        key = cls, hashlib.sha256(ascii(data).encode()).digest()
        if key not in valid:
            validate(cls, data)
            valid.add(key)

    dbtClassMixin.validate = classmethod(validate_once)


def _remember_compiled() -> None:
    """dbt compiles a templated var, config or test anew for each node that has it."""
    import jinja2
    from dbt_common.clients.jinja import MacroFuzzEnvironment

    compile_ = MacroFuzzEnvironment.compile
    codes: dict[tuple[type, bool, str], Any] = {}

    def compile_once(environment: Any, source: Any, *more: Any, **options: Any) -> Any:
        if more or options or not isinstance(source, str):
            return compile_(environment, source, *more, **options)
        # dbt's environments differ in these two, and Jinja works out constants as it compiles.
        key = type(environment), environment.undefined is jinja2.Undefined, source
        code = codes.get(key)
        if code is None:
            if len(codes) >= _MAX_TEMPLATES:
                codes.clear()
            code = codes[key] = compile_(environment, source)
        return code

    MacroFuzzEnvironment.compile = compile_once
