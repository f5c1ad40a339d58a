"""Rank 0 dies in the last step, and its replacement joins once the other has left its loop.

The replacement then tries again under another name, as one would that came when all had gone.
"""

import os

from elastic_jobs import Trainer, check, die, loader
from scenario import RANK, flag, say, wait_for

RESTARTS = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if RESTARTS:
    wait_for(flag("trained").exists)
trainer = Trainer()
if RESTARTS:
    flag("joined").touch()
after = None if RANK else lambda net: net.step < 6 or die()
try:
    check([trainer.train(loader(), after=after, epochs=1)], 1)
except SystemExit as ending:
    say(f"the replacement that saw the other go ends with {ending.code}")
    trainer.net.close()
    Trainer(name="another").train(loader(), epochs=1)
say(f"rank {RANK} saves the model")
flag("trained").touch()
wait_for(flag("joined").exists)
