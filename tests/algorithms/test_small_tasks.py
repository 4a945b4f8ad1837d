"""The shipped settings solve each family's small tasks."""

import pytest
from support import train

POLE, SWING = "gymnax/CartPole-v1", "gymnax/Pendulum-v1"
MEMORY = "gymnax/MemoryChain-bsuite"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "mark"),
    [
        ("ppo", POLE, "steps=3e5", 475),
        ("ppo", "gymnasium/CartPole-v1", "steps=3e5", 475),
        ("rec_ippo", MEMORY, "env.memory_length=10 steps=1.5e5", 0.95),
        ("sac", SWING, "steps=3e4", -180),
        ("td3", "gymnasium/Pendulum-v1", "steps=3e4", -180),
        ("r2d2", MEMORY, "env.memory_length=10 steps=1e5", 0.9),
        *((name, POLE, "steps=1e6", 475) for name in ("es", "openes", "ars", "cma_es", "sep_cma_es")),
        ("es", MEMORY, "env.memory_length=10 net.core=gru steps=1e6", 0.9),
        ("erl_es", SWING, "steps=1.5e5", -180),
    ],
)
def test_the_shipped_settings_reach_the_mark(algorithm, env, settings, mark, tmp_path, capsys):
    result = train(algorithm, env, f"{settings} devices=1 eval.every=1e7 eval.episodes=128", tmp_path)
    assert result.summary["final"]["return"] >= mark and "Warning" not in capsys.readouterr().err
