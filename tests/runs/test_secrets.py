"""cfxlab stores and prints no secret."""

import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from cfxlab.utils import secrets
from tests.support import COLOR_JOB, ROOT, Colours, build_command, read_directory, read_metrics, read_trials

JOB = [*COLOR_JOB, "dataset.root=photos", "limit=2"]


def assert_no_secret(directory, output):
    """Assert that the secret is in neither `output` nor any path or file in `directory`, except the user's configs."""
    files = {path: content for path, content in read_directory(directory).items() if path.parent.name != "conf"}
    assert not [path for path, content in files.items() if b"hunter2" in content or "hunter2" in str(path)]
    assert "hunter2" not in output


@pytest.fixture
def url_template(server, image_root, tmp_path, monkeypatch):
    """A URL with a password and a signature, and a placeholder for the file name. The server has the file `weights`."""
    directory, url = server
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "downloads"))
    torch.save(Colours().state_dict(), directory / "weights")
    return url.replace("://", "://me:hunter2-pass@") + "/{}?X-Signature=hunter2%2Bsig&expires=1,2"


@pytest.mark.slow
def test_cli_secret_in_override_is_not_stored_or_printed(cli, run_cli_expect_error, url_template, tmp_path, capsys):
    arguments = [*JOB, "logger=wandb", "hydra.run.dir=run"]
    url = url_template.format("weights")
    missing_url = url_template.format("missing")
    cli(*arguments, f"model.checkpoint={url}")
    cli(*arguments, f"model.checkpoint={url.replace('sig', 'renewed')}")  # resumes
    cli(*arguments, f"model.checkpoint={url}", "+model.network.api_key=hunter2", "--cfg", "job")
    cli("-m", *arguments, f"model.checkpoint='{url}','{missing_url}'", "hydra.sweep.dir=sweep")
    output = "".join(capsys.readouterr())
    output += run_cli_expect_error(*arguments, f"model.checkpoint={missing_url}", "hydra.run.dir=other")
    assert read_metrics("run")["flipped"]
    assert [row["state"] for row in read_trials("sweep")] == ["COMPLETE", "FAIL"]
    assert "404" in output
    assert_no_secret(tmp_path, output)


@pytest.mark.slow
def test_launcher_secret_in_yaml_file_is_not_stored_or_printed(cli, url_template, tmp_path, capsys):
    url = url_template.format("weights")
    swept = f"\"'{url}'\""
    sweeper = f"{{params: {{model.checkpoint: {swept}, seed: 0}}, queue: [{{model.checkpoint: {swept}}}]}}"
    group = Path("configs/conf")
    group.mkdir(parents=True)
    (group / "signed.yaml").write_text(f"# @package model\ncheckpoint: {url}")
    (group / "swept.yaml").write_text(f"# @package _global_\ndefaults: [signed]\nhydra: {{sweeper: {sweeper}}}")
    arguments = ["--config-dir", "configs", *JOB]
    cli(*arguments, "+conf=signed", "--cfg", "job")
    cli(*arguments, "+conf=signed", "hydra.run.dir=run")
    command = build_command("-m", *arguments, "+conf=swept", "launcher=submitit_local", "hydra.sweep.dir=sweep")
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert read_metrics("run") == read_metrics("sweep/0")
    assert_no_secret(tmp_path, "".join(capsys.readouterr()) + process.stdout + process.stderr)


@given(
    st.text("abcXYZ019!$&()*+,;=:@/%-._~", min_size=1, max_size=12),
    st.sampled_from(["https://me:{}@host/w.pt", "https://host/w.pt?sig={}", "postgresql+psycopg://me:{}@host:5432/db"]),
)
def test_hide_override_secrets_any_password_round_trips(suffix, template):
    url = template.format("hunter2" + suffix)
    with mock.patch.dict(os.environ, {secrets.SECRETS_ENV_VAR: ""}):
        assert "hunter2" not in secrets.redact(f"Cannot get {url}.") + str(secrets.redact_settings({"a": [url]}))
        masked = secrets.hide_override_secrets(f"key='{url}'")
        assert "hunter2" not in masked
        assert "host" in masked
        assert secrets.reveal_secrets(masked.removeprefix("key='").removesuffix("'")) == url


@pytest.mark.parametrize(
    "override",
    [
        "+dataset.accessToken=hunter2",
        "+dataset.hf-token='hunter2,x'",
        "+dataset.auth={user:bob,token:hunter2,tries:3}",
        "+dataset.credentials={user:bob,key:'hunter2'}",
        "+dataset.private_key=[hunter2,b]",
        "+dataset.mirrors=[plain,'https://a:hunter2@host/x']",
        "model.checkpoint='https://u:hunter2@host/${seed}.pt?sig=hunter2&n=${seed}'",
    ],
)
def test_hide_override_secrets_any_value_syntax_round_trips(override, monkeypatch):
    def parse_value(text):
        return OverridesParser.create().parse_override(text).value()

    monkeypatch.setenv(secrets.SECRETS_ENV_VAR, "")
    masked = secrets.hide_override_secrets(override)
    assert "hunter2" not in masked
    assert secrets.reveal_secrets(parse_value(masked)) == parse_value(override)
    key = override.partition("=")[0]
    assert secrets.redact_settings({key: parse_value(masked)}) == secrets.redact_settings({key: parse_value(override)})


@pytest.mark.parametrize("override", ["+model.cls_token=0", "+a.num_tokens=3", "+a.pool=token", "+a.token=${oc.env:T}"])
def test_hide_override_secrets_ordinary_setting_is_unchanged(override):
    assert secrets.hide_override_secrets(override) == override
