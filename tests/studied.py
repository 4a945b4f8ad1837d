"""The runs that the tests of recordings, interventions and dynamics share, as arguments for `trained`."""

from built import SETTINGS
from support import TESTS, toy

BUILT = TESTS / "built.py"
STORED_LSTM = TESTS / "fixtures/v1/rec_ppo"
_SMALL = "net.hidden=[4] net.core_size=5 steps=1 eval.episodes=4"

SEPARATE_LSTMS = (
    "rec_ippo",
    toy("Match"),
    f"{_SMALL} net.core=lstm algo.share_parameters=false net.post=[5] num_envs=4",
)
NOISY_R2D2 = ("r2d2", "gymnasium/CartPole-v1", f"{_SMALL} net.core=rnn net.core_noise=0.1 num_envs=2")
TURNS = ("rec_ppo", "pgx/tic_tac_toe", f"{_SMALL} num_envs=16")
BYTES = ("rec_ppo", f"{BUILT}:RecallInBytes", f"{_SMALL} num_envs=4")


def wired(env, settings=""):
    return f"{BUILT}:Wired", f"{BUILT}:{env}", f"{SETTINGS} {settings}"
