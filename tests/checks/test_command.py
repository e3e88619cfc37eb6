"""`replaysvc check`, as it is typed."""

import io
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

import replaysvc
from replaysvc.config.loading import dump
from tests.checks.environments import FILE
from tests.checks.tables import CONFIG
from tests.harness import numbers

ROOT = Path(__file__).parents[2]
ENVS = "tests.checks.environments"
SERVED = dump(CONFIG)
STOCK = """\
tables:
  typed:
    signature: {name: {dtype: string}, x: {shape: [2], dtype: float32}}
    max_size: 50
    queue: true
  untyped: {signature: {dtype: bool}, max_size: 50, sampler: lifo}
  misfits: {signature: {shape: 3, dtype: int8}, max_size: 50, queue: true}
"""


@pytest.fixture
def check(run):
    def check(text, *arguments):
        Path("replay.yaml").write_text(text, "utf-8")
        return run("check", "replay.yaml", *arguments)

    return check


def findings(result, severity="error"):
    checks = json.loads(result.out)["checks"]
    return [
        (x["table"], x["field"], x["expected"], x["found"])
        for check in checks
        for x in check["findings"]
        if x["severity"] == severity
    ]


def test_a_sound_file_shows_its_items_and_memory(check):
    result = check(FILE, "--env", f"{ENVS}:Walk")
    lines = [" ".join(line.split()) for line in result.out.splitlines()]
    assert result.status == 0
    assert lines[0].startswith("table 'transitions': 3-step transitions; 1,000 items take about")
    assert "next_observation['position'] float32[2]" in lines
    assert "observation['frames'] uint8[?, 3] stacked on axis 1" in lines
    assert f"env {ENVS}:Walk: ok" in lines


def test_a_bad_file_exits_with_2_in_every_format(check):
    text = FILE.replace("max_size: 10\n", "max_sise: 10\n")
    results = {name: check(text, "--format", name) for name in ("text", "json", "junit", "github")}
    assert {result.status for result in results.values()} == {2}
    assert "replay.yaml:14: error: tables.rollouts.max_sise: unknown key" in results["text"].out
    assert json.loads(results["json"].out)["checks"][0]["findings"][0]["line"] == 14
    assert "did you mean" in ElementTree.fromstring(results["junit"].out).find(".//failure").text
    assert results["github"].out.startswith("::error file=replay.yaml,line=14,title=")


def test_a_float64_observation_fails_in_every_format(check):
    def result(name):
        result = check(FILE, "--env", f"{ENVS}:doubles", "--format", name)
        assert result.status == 1
        return result

    message = "observation['position'] is float64[2], expected float32[2]"
    assert (
        f"replay.yaml:3: error: tables 'transitions', 'rollouts': {message}" in result("text").out
    )
    assert findings(result("json")) == [
        (table, "observation['position']", "float32[2]", "float64[2]")
        for table in ("transitions", "rollouts")
    ]
    suites = ElementTree.fromstring(result("junit").out)
    assert [suite.get("failures") for suite in suites] == ["0", "2"]
    assert message in suites.find(".//testcase[@name='rollouts']/failure").get("message")
    assert result("github").out.startswith("::error file=replay.yaml,line=3,")


@pytest.mark.parametrize("name", ["text", "junit", "github"])
def test_what_an_environment_says_stays_text(check, name):
    out = check(FILE, "--env", f"{ENVS}:shouting", "--format", name).out
    assert "forged" in out
    assert "\x1b" not in out
    assert "\n::error::forged" not in out
    assert name != "github" or "50%25" in out
    assert name != "junit" or "<&>" in ElementTree.fromstring(out).find(".//failure").text


def test_tables_of_another_environment_can_be_left_out(check):
    text = FILE + "    environment: {observation: {dtype: bool}, action: {dtype: bool}}\n"
    assert "replay.yaml:15: error: table 'rollouts'" in check(text, "--env", f"{ENVS}:Walk").out
    assert check(text, "--env", f"{ENVS}:Walk", "--table", "transitions").status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--env", "no_such_module:make"], "no_such_module"),
        (["--env", ""], "is empty"),
        (["--extras", "state"], "expected module:name"),
        (["--extras", f"{ENVS}:STAET"], "no attribute 'STAET'"),
        (["--env", f"{ENVS}:Walk", "--table", "rolouts"], "did you mean 'rollouts'"),
        (["--server", "no port"], "host:port"),
        (["--checkpoint", "."], "holds none"),
        (["--against", "absent.yaml"], "cannot be read"),
    ],
)
def test_bad_usage_exits_with_2(check, arguments, message):
    result = check(FILE, *arguments)
    assert result.status == 2
    assert message in result.out + result.err


def test_only_a_breaking_change_fails_against_an_older_file(check):
    Path("old.yaml").write_text(FILE)
    safe = check(FILE.replace("1000", "2000"), "--against", "old.yaml")
    assert safe.status == 0
    assert ":11: note: table 'transitions': max_size was 1000, is now 2000 (safe)" in safe.out
    result = check(
        FILE.replace("steps: 3", "steps: 5"), "--against", "old.yaml", "--format", "json"
    )
    assert result.status == 1
    assert json.loads(result.out)["checks"][1]["findings"][0]["breaks"] == ["actors", "stored data"]


def test_a_table_that_no_episode_fills_fails(check):
    def played(length, env, *arguments, ending="write"):
        table = f"sequence: {{length: {length}, period: 2, end_of_episode: {ending}}}"
        text = FILE.replace("episode: {max_length: 7}", table)
        return check(text, "--env", f"{ENVS}:{env}", "--max-steps", "40", *arguments)

    never = played(8, "Walk")
    assert never.status == 1
    assert (
        "replay.yaml:13: error: table 'rollouts': 20 of 20 episodes were shorter than a window, "
        "and gave no item: the longest had 6 steps"
    ) in never.out
    rarely = played(8, "Luck")
    assert (rarely.status, "warning: table 'rollouts': 9 of 10 episodes" in rarely.out) == (0, True)
    cut_short = played(80, "Walk", "--max-steps", "5")
    for result in (played(7, "Walk"), played(8, "Walk", ending="zero_pad"), cut_short):
        assert (result.status, "no item" in result.out) == (0, False)


def test_an_example_of_extras_is_compared_with_the_tables_that_have_some(check):
    vector = "{shape: [8], dtype: float32}"
    log_prob = "  log_prob: {shape: [], dtype: float32}\n"
    state = f"  state: {{hidden: {vector}, cell: {vector}}}\n"
    text = FILE.replace(log_prob, log_prob + state) + "    extras: []\n"
    arguments = "--extras", f"{ENVS}:recurrent_extras", "--format", "json"
    assert findings(check(text, *arguments)) == []
    wider = check(text.replace("[8]", "[16]"), *arguments)
    assert (wider.status, findings(wider)) == (
        1,
        [
            ("transitions", f"extras['state'][{key!r}]", "float32[16]", found)
            for key, found in (("cell", "float64[8]"), ("hidden", "float32[8]"))
        ],
    )
    whole = check(text.replace("[], dtype: float32", "[], dtype: int32"), *arguments)
    assert findings(whole) == [("transitions", "extras['log_prob']", "int32[]", "float64[]")]
    assert "extras has the undeclared key 'state'" in check(FILE, *arguments).out
    assert "no table declares extras" in check(text, *arguments, "--table", "rollouts").out


@pytest.mark.parametrize("framework", ["jax.numpy", "torch"])
def test_an_example_of_extras_may_be_a_frameworks_array(check, framework):
    pytest.importorskip(framework)
    module = f"extras_of_{framework[:3]}"
    options = ", requires_grad=True" * (framework == "torch")
    Path(f"{module}.py").write_text(
        f"import {framework} as x\nE = {{'log_prob': x.ones((){options})}}"
    )
    assert check(FILE, "--extras", f"{module}:E").status == 0


def test_a_comment_accepts_the_one_change_that_it_quotes_and_only_once(check):
    def against(old, new):
        Path("old.yaml").write_text(old)
        return check(new, "--against", "old.yaml")

    old = FILE + "weights: [policy]\n"
    new = FILE.replace("steps: 3", "steps: 5").replace("shape: [2]", "shape: [4]")
    refused = against(old, new)
    assert (refused.status, "copy its message into the file" in refused.out) == (1, True)
    messages = [line.partition("error: ")[2] for line in refused.out.splitlines()]
    comments = [f"# accept: {message}\r\n" for message in messages if message]
    assert len(comments) == 3
    accepted = against(old, new + "".join(comments))
    assert (accepted.status, accepted.out.count(", accepted\n")) == (0, 3)
    for missing in comments:
        assert against(old, new + "".join(set(comments) - {missing})).status == 1

    comment = "# accept: table 'transitions': n_step.steps was 3, is now 5\n"
    five = comment + FILE.replace("steps: 3", "steps: 5")
    assert against(FILE, five).status == against(comment + FILE, comment + five).status == 0
    assert against(comment + FILE, five).status == 1
    for wrong in (five.replace("now 5", "now 50"), five.replace("'transitions'", "'rollouts'")):
        result = against(FILE, wrong)
        assert (result.status, "matches no change" in result.out) == (1, True)


def test_dropped_weights_are_not_called_a_table(check):
    Path("old.yaml").write_text(FILE + "weights: [policy]\n")
    result = check(FILE, "--against", "old.yaml")
    assert result.status == 1
    assert "error: the weights 'policy' are gone, with any stored values" in result.out


def test_looking_at_a_server_takes_nothing_from_it(check, filled):
    before = filled.replay.tables()["queue"]
    assert check(SERVED, "--server", filled.address).status == 0
    changed = SERVED.replace("max_length: 12", "max_length: 12, mask: true", 1)
    changed = changed.replace("  queue:\n", "  renamed:\n").replace("size: 1}", "size: 2}")
    result = check(changed, "--server", filled.address, "--format", "json")
    assert result.status == 1
    assert findings(result) == [
        ("episodes", "episode.mask", "true", "false"),
        ("renamed", None, "present", "absent"),
    ]
    assert findings(result, "note") == [
        ("copied_nothing", "max_size", "2", "1"),
        ("queue", None, "absent", "present"),
    ]
    after = filled.replay.tables()["queue"]
    assert (after.size, after.samples) == (before.size, before.samples) == (20, 0)


def test_a_server_that_is_not_there_fails_the_check(check):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = check(FILE, "--server", f"127.0.0.1:{unused.getsockname()[1]}", "--timeout", 1)
    assert result.status == 1
    assert "could not be compared" in result.out


def test_a_checkpoint_fails_only_what_its_restore_would_refuse(check, filled):
    assert (
        check(SERVED.replace("period: 4", "period: 2"), "--checkpoint", filled.folder).status == 0
    )
    changed = SERVED.replace("steps: 1", "steps: 2", 1)
    result = check(changed, "--checkpoint", filled.folder, "--format", "json")
    assert result.status == 1
    assert findings(result) == [("transitions", "n_step.steps", "2", "1")]


@pytest.mark.parametrize("has_generation", [True, False])
def test_a_table_that_only_the_journal_has_counts_as_stored(check, server, has_generation):
    if has_generation:
        server.start({"old": numbers()})
        server.stop()
    server.start({"old": numbers(), "new": numbers()})
    with replaysvc.connect(server.address, 30) as replay:
        replay.insert("new", [1, 2, 3])
    server.kill()
    assert check(server.file.read_text(), "--checkpoint", server.data).status == 0
    assert server.refusal({"old": numbers()})[0] == 2
    result = check(server.file.read_text(), "--checkpoint", server.data, "--format", "json")
    assert (result.status, [table for table, *_ in findings(result)]) == (1, ["new"])


def test_a_damaged_generation_is_named_and_passed_over(check, filled):
    newest = shutil.copytree(next(filled.folder.glob("generation-*")), "data/generation-00000002")
    older = shutil.copytree(newest, "data/generation-00000001")
    Path(newest, "items.tfrecord").write_bytes(b"")
    result = check(SERVED, "--checkpoint", "data")
    assert result.status == 0
    assert f"warning: {newest}/items.tfrecord has 0 bytes" in result.out
    shutil.rmtree(older)
    assert check(SERVED, "--checkpoint", "data").status == 1


@pytest.mark.reverb
@pytest.mark.parametrize("option", ["--server", "--checkpoint"])
def test_stock_reverb_is_compared_by_signature(check, stock, option):
    subject = stock.address if option == "--server" else stock.folder
    same = check(STOCK, option, subject, "--format", "json")
    assert same.status == 0
    if option == "--server":
        assert findings(same, "note") == [
            ("untyped", "sampler", "lifo", "fifo"),
            ("untyped", "max_times_sampled", "0", "1"),
            ("untyped", "rate_limit", "min_size 1", "min_size 1, ratio 1 within [0, 50]"),
        ]
        assert findings(same, "warning") == [("untyped", None, None, None)]
        kind = FILE.replace("transitions:", "typed:")
        assert "only a signature, so `n_step` was not compared" in check(kind, option, subject).out
    other = check(STOCK.replace("[2]", "[3]"), option, subject, "--format", "json")
    assert findings(other) == [("typed", "['x']", "float32[3]", "float32[2]")]


def test_the_hook_takes_every_changed_file(run):
    [hook] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    Path("good.yaml").write_text(FILE)
    Path("bad.yaml").write_text("tables: 3")
    command = shlex.split(hook["entry"])[1:]
    assert run(*command, "good.yaml", "good.yaml").status == 0
    assert run(*command, "bad.yaml", "good.yaml").status == 2


def test_the_example_workflow_annotates_a_breaking_change(run, tmp_path):
    workflow = yaml.safe_load((ROOT / "examples" / "ci-workflow.yml").read_text())
    assert run("init", "--env", "CartPole-v1").status == 0
    script = f"""
        git init -q && git config user.name test && git config user.email test@example.com
        git add replay.yaml && git commit -qm base
        sed -i 's/dtype: int64/dtype: int32/' replay.yaml && git commit -qam change
        {workflow["jobs"]["check"]["steps"][-1]["run"]}
    """
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    env = {"PATH": path, "RUNNER_TEMP": str(tmp_path)}
    done = subprocess.run(["bash", "-ec", script], env=env, capture_output=True, text=True)
    *_, line = [line for line in done.stdout.splitlines() if line.startswith("::error")]
    assert done.returncode == 1
    assert "action was int64[], is now int32[]" in line

    # With no base to compare with, as after a shallow clone, the step must not pass.
    step = workflow["jobs"]["check"]["steps"][-1]["run"]
    script = f"git checkout -q --orphan alone && git commit -qm alone\n{step}"
    done = subprocess.run(["bash", "-ec", script], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (128, "")


def test_checks_and_inspect_import_neither_tensorflow_nor_reverb(filled, tmp_path):
    (tmp_path / "walk.yaml").write_text(FILE)
    (tmp_path / "served.yaml").write_text(SERVED)
    script = """
import sys
from replaysvc import testing
from replaysvc.cli.app import build_app

folder, address, data = sys.argv[1:]
walk, served = f"{folder}/walk.yaml", f"{folder}/served.yaml"
for arguments in (
    ["check", walk, "--env", "tests.checks.environments:Walk", "--against", walk],
    ["check", served, "--server", address, "--checkpoint", data],
    ["inspect", data],
    ["schema"],
):
    assert not build_app()(arguments, standalone_mode=False)
testing.assert_matches(next(testing.fake_batches(walk, "rollouts", 2)), walk, "rollouts", 2)
print({"tensorflow", "reverb", "jax", "torch", "gymnasium"} & set(sys.modules))
"""
    command = [sys.executable, "-c", script, tmp_path, filled.address, filled.folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.endswith("\nset()\n"), done.stderr


def test_a_tab_in_a_name_is_a_warning(check):
    result = check(FILE.replace("rollouts", '"roll\touts"'))
    assert result.status == 0
    assert "replay.yaml:12: warning: a tab is read as a space" in result.out


@pytest.mark.parametrize("report_format", ["text", "json", "junit", "github"])
def test_names_that_the_output_cannot_encode_are_escaped(check, monkeypatch, report_format):
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stdout)
    text = FILE.replace("rollouts", "\N{CYRILLIC SMALL LETTER YA}")
    assert check(text, "--env", f"{ENVS}:doubles", "--format", report_format).status == 1
    assert (b"&#1103;" if report_format == "junit" else rb"\u044f") in stdout.buffer.getvalue()
