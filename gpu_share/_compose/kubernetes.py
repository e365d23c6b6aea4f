"""The settings as a strategic merge patch for a Deployment, StatefulSet, DaemonSet or Job. Pure."""

import re
from typing import Any

from gpu_share._compose import container, yaml_text
from gpu_share._compose.container import LEDGER_TARGET, LEDGER_VOLUME
from gpu_share._errors import SettingsError
from gpu_share._ledger.folder import DEFAULT
from gpu_share._settings import Settings
from gpu_share._sizes import spell

_HEADER = "# Written by `gpu-share show --format kubernetes`, for `kubectl patch --patch-file`.\n"
_CONTAINER_NAME = re.compile(r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?")


def patch(settings: Settings, name: str) -> str:
    """Gives the container `name` its settings, its RAM limit and the node's ledger. It asks for its GPU itself."""
    if not _CONTAINER_NAME.fullmatch(name):
        fault = (
            f"--program {name[:80]!r} is not a container's name" if name else "the patch is for one container"
        )
        raise SettingsError(f"{fault}; give --program its name in the pod, in small letters, digits and '-'")
    container.refuse(settings, "", "a manifest")
    planned = container.plan(settings)
    entry: dict[str, Any] = {
        "name": name,
        # Kubernetes puts variables in place of `$(NAME)`, here but not in a path.
        "env": [{"name": key, "value": text.replace("$", "$$")} for key, text in planned.variables.items()],
        "volumeMounts": [{"name": LEDGER_VOLUME, "mountPath": LEDGER_TARGET}],
    }
    if settings.host_memory_limit:
        entry["resources"] = {"limits": {"memory": spell(settings.host_memory_limit).removesuffix("B")}}
    # DirectoryOrCreate would make a folder that only root can write to, and shut the node's other users out.
    ledger = {"path": str(planned.ledger_folder or DEFAULT), "type": "Directory"}
    pod = {"containers": [entry], "volumes": [{"name": LEDGER_VOLUME, "hostPath": ledger}]}
    return _HEADER + yaml_text.dump({"spec": {"template": {"spec": pod}}}, for_compose=False)
