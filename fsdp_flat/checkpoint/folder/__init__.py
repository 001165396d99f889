"""`save_checkpoint`, `load_checkpoint` and the tools that work on their folder.

Entry points
    saving, loading         the two calls; `contents` has what they share
    preemption              `save_on_signal`
    exporting, inspecting   the commands that need no ranks
What they are built on
    background              the thread of a save that does not wait
    commit                  which save is the checkpoint, and when one may be removed
    writing, reading        a rank's data file
    index                   the file that says where each block lies
    storage                 a local folder or a URL
"""

from .loading import load_checkpoint
from .preemption import save_on_signal
from .saving import PendingSave, save_checkpoint

__all__ = ["PendingSave", "load_checkpoint", "save_checkpoint", "save_on_signal"]
