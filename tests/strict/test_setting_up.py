"""What a site is told when it makes its key, writes its policy and starts its worker."""

import json

import pytest
from typer.testing import CliRunner

from plait.errors import InputError
from plait.policy import load_policy
from plait_cli.app import app
from plait_worker.service import serve
from plait_worker.settings import WorkerSettings

KEY = "ed25519:" + "ab" * 32


def policy_file(folder, **rules):
    (path := folder / "policy.yaml").write_text(json.dumps(rules))
    return str(path)


def test_plait_key_makes_a_private_file_once_and_prints_the_public_half(tmp_path):
    first, again = (CliRunner().invoke(app, ["key", str(tmp_path / "k")]).stdout for _ in range(2))
    assert first == again
    assert (tmp_path / "k").stat().st_mode & 0o777 == 0o600
    policy = load_policy(policy_file(tmp_path, base="strict", partners={"ash": first}))
    assert policy.partners == {"ash": first.strip()}


def test_strict_is_guarded_with_more_rules(tmp_path):
    policy = load_policy(policy_file(tmp_path, base="strict", partners={"ash": KEY}))
    more = {"require_secure": True, "min_difference": 10, "partners": {"ash": KEY}}
    assert policy.model_dump() == load_policy("guarded").model_dump() | more
    assert policy.name == "strict"


def test_strict_alone_explains_that_it_needs_a_file():
    with pytest.raises(InputError, match="needs a policy file with `base: strict` and `partners`"):
        load_policy("strict")


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"base": "strict"}, "and `partners`"),
        ({"partners": None}, "`partners` has no value"),
        ({"analysts": None}, "`analysts` has no value"),
        ({"partners": {"ash": "secret"}}, "site 'ash': a public key is"),
        ({"partners": {"ash": KEY, "elm": KEY}}, "have the same key"),
    ],
)
def test_a_mistaken_policy_is_refused(tmp_path, rules, message):
    with pytest.raises(InputError, match=message):
        load_policy(policy_file(tmp_path, **rules))


def test_a_worker_with_partners_and_no_key_does_not_start(tmp_path):
    policy = policy_file(tmp_path, partners={"ash": KEY})
    with pytest.raises(InputError, match="plait key FILE"):
        serve(WorkerSettings("http://127.0.0.1:1", "token", "ash", tmp_path, policy=policy))
