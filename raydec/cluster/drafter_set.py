"""Works out which drafters a running deployment should have: those of its settings, with any later changes."""

from raydec.cluster.deployment import Deployment
from raydec.cluster.transport.messages import DrafterChange, DrafterSet
from raydec.cluster.transport.status_store import StatusStore
from raydec.core.request import DEFAULT_DRAFTER
from raydec.training.live.folder import LearningFolder


def read_operators_set(deployment: Deployment) -> DrafterSet:
    """Applies an operator's changes. It blocks on the head node."""
    changes = StatusStore(deployment.id, DrafterChange).read() if deployment.admin_key_digest else {}
    drafters = deployment.settings.named_drafters | {name: change.drafter for name, change in changes.items()}
    return DrafterSet(
        drafters={name: drafter for name, drafter in drafters.items() if drafter is not None},
        revisions={name: change.revision for name, change in changes.items()},
    )


def read_drafter_set(deployment: Deployment) -> DrafterSet:
    """Also makes the latest learnt version the default drafter, so it needs the folder of `learn`."""
    drafter_set = read_operators_set(deployment)
    if deployment.settings.learn:
        folder = LearningFolder(deployment.settings.learn)
        drafter_set.version = folder.current_version()
        if drafter_set.version is not None:
            drafter_set.drafters[DEFAULT_DRAFTER] = str(folder.version_path(drafter_set.version))
    return drafter_set
