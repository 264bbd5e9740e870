"""MaxText's training loop on a small model with FSDP, with the manual's recipe and without it."""

import pathlib

import jax
from library_runs import assert_all_in_kernels, follow, marks_for, recipe
from support import assert_close, by_kernel

import jax_mta

pytestmark = marks_for("maxtext")

SETTINGS = """
    steps=3 learning_rate_schedule_steps=10 learning_rate=0.01 adam_eps=1e-4 dtype=float32
    dataset_type=synthetic max_target_length=16 max_prefill_predict_length=8 vocab_size=64
    base_emb_dim=32 base_mlp_dim=64 base_num_decoder_layers=2 head_dim=16
    base_num_query_heads=2 base_num_kv_heads=2
    hardware=cpu skip_jax_distributed_system=true enable_tensorboard=false
"""


def test_train_loop(monkeypatch, tmp_path):
    monkeypatch.setenv("DECOUPLE_GCLOUD", "TRUE")  # MaxText then uses no cloud service.
    import maxtext
    from maxtext.configs import pyconfig
    from maxtext.trainers.pre_train import train

    def run():
        base = pathlib.Path(maxtext.__file__).parent / "configs/decoupled_base_test.yml"
        arguments = "", str(base), f"base_output_directory={tmp_path}", *SETTINGS.split()
        return jax.tree.leaves(train.train_loop(pyconfig.initialize(arguments), None))

    expected, compile_step, explanations = run(), train.aot_compile_step, []

    def explain_and_compile(step, arguments, *args, **options):
        explanations.append(jax_mta.explain(step, *arguments))
        return compile_step(step, arguments, *args, **options)

    monkeypatch.setattr(train, "aot_compile_step", explain_and_compile)
    monkeypatch.setattr(train, "train_step", train.train_step)  # So that the recipe is undone.
    follow(recipe("MaxText"))
    assert_close(numbers(by_kernel(run)), numbers(expected), 1e-4)
    (explanation,) = explanations
    assert_all_in_kernels(explanation)


def numbers(leaves):
    return [x for x in leaves if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)]
