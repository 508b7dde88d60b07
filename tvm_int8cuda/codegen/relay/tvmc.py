"""Makes "int8cuda" a target that tvmc knows, as in --target "int8cuda, cuda"."""

from typing import Any

from tvm.driver.tvmc import TVMCException, composite_target

from ...support.names import NAME


def _marked(module: Any, params: Any, mod_name: str, **options: Any) -> Any:
    """tvmc does not tell a partitioner the GPU, so hook.py partitions the module during the build."""
    if options:
        raise TVMCException(
            f'{NAME} takes no options. Give them to cuda, as in --target "{NAME}, cuda -arch=sm_90".'
        )
    return module.with_attr(NAME, True)


composite_target.REGISTERED_CODEGEN[NAME] = {
    "config_key": None,
    "pass_default": False,
    "default_target": None,
    "pass_pipeline": _marked,
}
