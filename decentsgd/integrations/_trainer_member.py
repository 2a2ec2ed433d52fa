"""What GossipTrainer does differently after `decentsgd.init(meet=...)`."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset, RandomSampler

from decentsgd import storage
from decentsgd.errors import InputError, Left
from decentsgd.integrations._shared import rank_files
from decentsgd.integrations._shared.members import Member, MemberRequests, ShardSampler
from decentsgd.integrations._shared.replica import Replica

_STRATEGIES = ("logging_strategy", "eval_strategy", "save_strategy")
_PERIODS = ("logging_steps", "eval_steps", "save_steps")
_COMMON = (
    *_STRATEGIES,
    *_PERIODS,
    *("max_steps", "learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "eval_delay"),
)


class TrainerMember:
    """One trainer's part in a job whose ranks come and go."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, args = trainer, trainer.args
        obstacles = {
            f'{name}="epoch", since each rank has its own epochs; use "steps"': getattr(args, name) == "epoch"
            for name in _STRATEGIES
        } | {
            "num_train_epochs, since an epoch's length changes; give max_steps": args.max_steps <= 0,
            "save_only_model, since a checkpoint must restart the job; leave it out": args.save_only_model,
            "load_best_model_at_end, which needs old checkpoints; leave it out": args.load_best_model_at_end,
            "an IterableDataset, whose shards cannot change; use one with an index": isinstance(
                trainer.train_dataset, IterableDataset
            ),
        }
        for obstacle, applies in obstacles.items():
            if applies:
                raise InputError(f"a meeting point cannot go with {obstacle}")
        self._held = ExitStack()  # for as long as the trainer lives
        args.output_dir = self._held.enter_context(storage.free_folder(args.output_dir, "checkpoint-*"))
        self._sampler: ShardSampler | None = None

    def sampler(self, usual: Any) -> ShardSampler:
        if type(usual) is not RandomSampler:
            raise InputError(
                f"a meeting point cannot go with a {type(usual).__name__}, since the ranks' shards change; "
                "use Trainer's random sampling"
            )
        args = self._trainer.args
        self._sampler = ShardSampler(len(usual), args.seed if args.data_seed is None else args.data_seed)
        return self._sampler

    def join(self, options: dict[str, Any], resumed: str | None) -> Replica:
        """Returns once this rank holds the job's model, or the job holds that of this rank's checkpoint."""
        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state
        if self._sampler is None:
            raise InputError(
                "a meeting point cannot go with a training loader of your own, since every rank would read "
                "the same batches; use Trainer's"
            )
        parts = {"lr_scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
        carry = {name: part for name, part in parts.items() if part is not None} | (
            options.get("carry") or {}
        )
        facts = {name: getattr(args, name) for name in _COMMON} | {"examples": len(self._sampler)}
        make = partial(Member, facts=facts, saved=resumed and _own_state(Path(resumed)))
        replica = Replica(trainer.model, lambda: [trainer.optimizer], options | {"carry": carry}, make)
        periods = [period for name in _PERIODS if (period := getattr(state, name))]
        replica.requests = MemberRequests(replica.gossip, periods, state.max_steps)
        self._sampler.gossip = replica.gossip
        self._follow(replica)
        return replica

    def step(self, replica: Replica) -> None:
        try:
            replica.step()
        except Left as left:
            if left.code:  # a signal, and not the end of the job
                replica.abandon()
                self._follow(replica)
                self._trainer._save_checkpoint(self._trainer.model, None)
            raise
        self._follow(replica)

    def _follow(self, replica: Replica) -> None:
        """Take the job's step. The next logged loss is still the mean over this rank's own steps."""
        jump = replica.gossip.steps - self._trainer.state.global_step
        self._trainer.state.global_step += jump
        self._trainer._globalstep_last_logged += jump


def _own_state(checkpoint: Path) -> dict[str, Any]:
    if not (path := checkpoint / rank_files.RankFiles(checkpoint).name(0, 1)).exists():
        raise InputError(
            f"{checkpoint} was not saved at a meeting point; start from its model with another output_dir"
        )
    return rank_files.read(path)["gossip"]
