"""Levanter's `Trainer` on a small Llama with FSDP, with the manual's recipe and without it."""

import types

import jax
from library_runs import assert_all_in_kernels, follow, marks_for, recipe
from support import assert_close, by_kernel

import jax_mta

pytestmark = marks_for("levanter")


def make_config(folder):
    from levanter.checkpoint import CheckpointerConfig
    from levanter.distributed import DistributedConfig
    from levanter.optim.config import AdamConfig
    from levanter.tracker import NoopConfig
    from levanter.trainer import TrainerConfig

    trainer = TrainerConfig(
        id="test",
        tracker=NoopConfig(),
        log_dir=folder,
        checkpointer=CheckpointerConfig(base_path=str(folder)),
        distributed=DistributedConfig(initialize_jax_distributed=False),
        require_accelerator=False,
        train_batch_size=8,
        num_train_steps=10,
        jax_config={},
    )
    trainer.initialize()
    return types.SimpleNamespace(trainer=trainer, optimizer=AdamConfig(0.01, epsilon=1e-4))


def train(config, optimizer):
    """Returns the last state, and the explanation of the step."""
    import haliax as hax
    from levanter.models.llama import LlamaConfig
    from levanter.models.lm_model import LmExample
    from levanter.trainer import Trainer

    def loss(model, example, *, key=None):
        return model.compute_next_token_loss(example, key=key)

    sizes = {"hidden_dim": 32, "intermediate_dim": 64, "num_heads": 2, "num_kv_heads": 2}
    llama, key = LlamaConfig(max_seq_len=16, num_layers=2, **sizes), jax.random.PRNGKey(0)
    with Trainer(config.trainer, optimizer, loss, add_default_hooks=False) as trainer:
        batch = config.trainer.TrainBatch
        tokens = hax.random.randint(key, (batch, llama.max_Pos), 0, 64)
        example = hax.vmap(LmExample.causal, batch)(tokens)
        vocabulary = hax.Axis("vocab", 64)
        state = trainer.initial_state(key, model_init=lambda: llama.build(vocabulary, key=key))
        for _ in range(3):
            state = trainer.train_step(state, example).state
        return state, jax_mta.explain(trainer._jit_train_step_fn_no_hook, state, (example,), {})


def test_trainer(tmp_path):
    config = make_config(tmp_path)
    optimizer = follow(recipe("Levanter"), config=config)["optimizer"]
    ours, explanation = by_kernel(lambda: train(config, optimizer))
    theirs, _ = train(config, config.optimizer.build(config.trainer.num_train_steps))
    assert_close((ours.model, ours.opt_state), (theirs.model, theirs.opt_state), 1e-4)
    assert_all_in_kernels(explanation)
