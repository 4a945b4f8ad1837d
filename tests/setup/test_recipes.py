"""A task gets its defaults from what it is, so a user's own is treated like one that shoal can name."""

import fnmatch

import gymnasium
import pytest
from support import cli, planned

import shoal
from shoal.envs import registry
from shoal.settings import catalogue, syntax
from shoal.setup import recipes, requests


def pendulum():
    return gymnasium.make("Pendulum-v1")


def hopper():
    return gymnasium.make("Hopper-v5")


def warehouse():
    return registry.adapter_module("jumanji").make_rware("tiny-2ag", {})


def connect_four():
    return registry.adapter_module("pgx").make_pgx("connect_four", {})


def breakout():
    import gymnax

    return gymnax.make("Breakout-MinAtar")


def brax_hopper():
    import brax.envs

    return brax.envs.get_environment("hopper")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "name", "factory", "key", "value"),
    [
        ("ppo", "gymnax/Breakout-MinAtar", breakout, "algo.entropy", 0.05),
        ("pqn", "gymnax/Breakout-MinAtar", breakout, "num_envs", 128),
        ("sac", "brax/hopper", brax_hopper, "algo.updates", 32),
    ],
)
def test_a_suites_values_follow_from_traits(algorithm, name, factory, key, value):
    assert planned(algorithm, name)[key] == planned(algorithm, factory)[key] == value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "name", "factory", "by_name"),
    [
        ("ppo", "gymnasium/Hopper-v5", hopper, []),
        ("sac", "gymnasium/Hopper-v5", hopper, []),
        ("ff_ippo", "rware/tiny-2ag", warehouse, []),
        ("ppo", "pgx/connect_four", connect_four, ["algo.normalise_observations"]),
    ],
)
def test_a_factory_gets_the_settings_of_the_named_task(algorithm, name, factory, by_name):
    named, own, plain = planned(algorithm, name), planned(algorithm, factory), planned(algorithm, name, "tuned=false")
    assert syntax.without(own, "environment", *by_name) == syntax.without(named, "environment", *by_name)
    assert own["algo.lr_decay"] and not plain["algo.lr_decay"]


@pytest.mark.parametrize(("limit", "gamma"), [(50, 0.99), (499, 0.99), (500, 0.995)])
def test_the_discount_rises_with_the_time_limit_and_never_falls(limit, gamma):
    assert planned("sac", pendulum, f"env.time_limit={limit}")["algo.gamma"] == gamma


def test_a_limit_that_nobody_stated_is_no_sign_of_long_episodes():
    assert planned("sac", lambda: pendulum().unwrapped)["algo.gamma"] == 0.99


def test_a_curriculum_gets_the_discount_of_its_longest_stage():
    assert planned("sac", pendulum, "env.time_limit=50 schedule.env.time_limit=[[0,50],[9,600]]")["algo.gamma"] == 0.995


@pytest.mark.parametrize(
    ("settings", "warmup"), [("steps=5000", 1000), ("steps=1e5", 5000), ("steps=5000 algo.warmup_steps=4000", 4000)]
)
def test_a_recipes_warm_up_takes_at_most_a_fifth_of_the_budget(settings, warmup):
    assert planned("sac", pendulum, f"env.time_limit=600 {settings}")["algo.warmup_steps"] == warmup


def test_a_refusal_shows_the_values_that_the_user_did_not_type():
    with pytest.raises(shoal.UsageError, match=r"algo\.buffer_size.*tuned=false.*algo\.warmup_steps=5000"):
        planned("sac", pendulum, "env.time_limit=600 algo.buffer_size=3000")


@pytest.mark.parametrize(("algorithm", "env"), [("sac", "gymnasium/Pendulum-v1"), ("dqn", "gymnasium/CartPole-v1")])
def test_a_budget_that_ends_in_the_warm_up_is_pointed_out(algorithm, env):
    short, enough = (shoal.make_algorithm(algorithm, env, {"steps": steps}).config for steps in (2000, 2001))
    assert "Nothing will be learnt" in "".join(short.algo.notices(short))
    assert not list(enough.algo.notices(enough))


@pytest.mark.slow
def test_a_game_of_three_sides_needs_no_settings():
    assert planned("ppo", "pgx/sparrow_mahjong")["selfplay.pool"] == 0


def test_what_the_user_gives_wins_and_the_critic_follows_it():
    settings = planned("sac", pendulum, "net.hidden=[8] algo.lr_decay=false")
    assert list(settings["net.hidden"]) == list(settings["critic.hidden"]) == [8]
    assert not settings["algo.lr_decay"] and settings["algo.tau"] == 0.02


def test_more_environments_keep_the_recipes_proportions():
    usual, wider = (planned("ppo", pendulum, settings) for settings in ("", "num_envs=32"))
    assert (usual["num_envs"], usual["algo.minibatches"], wider["algo.minibatches"]) == (16, 8, 16)


def test_a_class_of_the_users_gets_the_recipe_of_its_preset_and_no_other():
    reference = catalogue.presets()["sac"].reference
    assert planned(reference, pendulum, "preset=sac")["algo.tau"] == 0.02
    assert planned(reference, pendulum)["algo.tau"] == 0.01


@pytest.mark.slow
def test_only_a_board_game_is_evaluated_greedily():
    def poker():
        return registry.adapter_module("pgx").make_pgx("leduc_holdem", {})

    assert planned("ppo", connect_four)["eval.greedy"] and not planned("ppo", poker)["eval.greedy"]


def test_every_recipe_names_known_traits_and_settings():
    for entry in catalogue.recipes():
        assert set(entry["traits"]) <= recipes.TRAITS.keys()
        for pattern in entry["algorithms"]:
            names = fnmatch.filter(catalogue.presets(), pattern)
            assert names
            for name in names:
                fields = requests.algorithm_class(name).Settings.model_fields
                assert entry["settings"].get("algo", {}).keys() <= fields.keys()


def test_the_chosen_values_are_shown():
    first = cli("config", "sac", "gymnasium/Pendulum-v1", "algo.lr=0.1").out.splitlines()[0]
    assert "tuned=false" in first and "algo.tau=0.02" in first and "algo.lr=" not in first


def test_a_scheduled_rate_is_decayed_only_if_that_is_asked_for():
    schedule = "schedule.algo.lr=[[0,1e-3],[1000,1e-4]]"
    assert planned("ppo", pendulum)["algo.lr_decay"] and not planned("ppo", pendulum, schedule)["algo.lr_decay"]
    assert planned("ppo", pendulum, f"{schedule} algo.lr_decay=true")["algo.lr_decay"]


@pytest.mark.parametrize(
    ("algorithm", "env", "hold"),
    [("dqn", "gymnasium/CartPole-v1", 64), ("td3", pendulum, 64), ("sac", hopper, 1), ("sac", "gymnax/Pendulum-v1", 1)],
)
def test_random_actions_last_on_a_python_task_with_few_joints(algorithm, env, hold):
    assert planned(algorithm, env)["algo.hold"] == hold


def test_a_row_is_left_out_for_a_class_that_lacks_one_of_its_settings():
    traits, fields = {"python", "one agent", "vectors", "few joints"}, shoal.algorithms.DQNSettings.model_fields.keys()
    whole, older = (catalogue.recipe("dqn", traits, each) for each in (fields, fields - {"hold"}))
    assert whole["algo.hold"] == 64 and older == syntax.without(whole, "algo.hold")
