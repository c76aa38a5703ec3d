"""Training through the node and through the command."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import comfy.model_management
import pytest
import torch
from comfy.model_management import InterruptProcessingException
from safetensors.torch import load_file

from ddit_core import cli
from ddit_core.cli import loading
from ddit_core.demo import WEIGHTS_DIRECTORY
from ddit_core.demo.prompts import generate_training_prompts
from tools import ROOT
from tools.server import find_free_port

from .base_models import get_weight_bytes
from .graphs import (
    apply_ddit_loader,
    apply_manual_schedule,
    build_mini_flux_graph,
    build_mini_wan_graph,
    compute_normalized_mse,
    count_low_resolution_steps,
    encode_prompt,
    execute_node,
    get_simple_sigmas,
    load_mini,
    sample_advanced,
)
from .minimal_model import build_minimal_inputs
from .quality import assert_similar
from .tiny_models import build_random_prompt, build_tiny_graph

QUICK_SETTINGS = {"width": 64, "height": 64, "steps": 6, "rank": 2, "batch_size": 2, "sizes": "2p"}
QUICK_SETTINGS |= {"checkpoint_every": 2, "floor_2p": 0.95, "floor_4p": 0.97}


def run_trainer(model=None, clip=None, name="a", prompts="", **settings):
    model, clip = model or build_mini_flux_graph(64).model, clip or load_mini("mini-flux")[1]
    return execute_node("DDiTTrainer", model=model, clip=clip, prompts=prompts, name=name, **QUICK_SETTINGS | settings)


def raise_interrupt():
    raise InterruptProcessingException


def have_equal_weights(directory, *names):
    """Return whether the two adapters `names` in `directory` have bit-identical weights."""
    first, second = (load_file(directory / f"{name}.safetensors") for name in names)
    return all(torch.equal(tensor, second[key]) for key, tensor in first.items())


def test_300_steps_halve_low_resolution_error_on_held_out_prompts(adapter_directory):
    graph = build_mini_flux_graph(cfg=3, steps=16)
    clip, original_weights = load_mini("mini-flux")[1], get_weight_bytes(graph.model)
    lines = generate_training_prompts().splitlines()
    prompts = "\n".join(line for line in lines if "dotted teal" not in line and "checkered orange" not in line)
    model, chart = execute_node(
        "DDiTTrainer", model=graph.model, clip=clip, prompts=prompts, width=256, height=256, steps=300,
        name="custom/first", batch_size=2, gradient_checkpointing=False,
    )  # fmt: skip
    assert chart.shape[::3] == (1, 3)
    assert [path.name for path in (adapter_directory / "custom").iterdir()] == ["first.safetensors"]
    assert all(map(torch.equal, original_weights, get_weight_bytes(graph.model)))
    assert not any(weight.grad is not None for weight in graph.model.model.parameters())
    assert count_low_resolution_steps(graph.sample_with_trace(model, steps=50)[1])
    sigmas = get_simple_sigmas(graph.model, 50)[:8]  # down to the minimum sigma of 2p
    models = [apply_ddit_loader(graph.model, "off")]
    models += [apply_manual_schedule(graph.model, "1x2p", name) for name in ("built-in", "custom/first.safetensors")]
    for prompt in ("five dotted teal stars on tiled brown", "checkered orange square on faded sand"):
        held_out_graph = replace(graph, positive=encode_prompt(prompt))
        baseline, built_in, trained = (sample_advanced(held_out_graph, model, sigmas)[0] for model in models)
        assert_similar(trained, baseline, 0.5 * compute_normalized_mse(built_in, baseline))


@pytest.mark.parametrize("optimizer", ["prodigy", "adamw"])
def test_interrupted_run_resumes_to_identical_adapter(optimizer, adapter_directory, step_actions):
    settings = {"optimizer": optimizer, "reuse": 1, "cache_mb": 1, "sizes": "2p and 4p", "cfg": 3}
    settings |= build_minimal_inputs()
    run_trainer(name="uninterrupted", **settings)
    step_actions[3] = raise_interrupt
    with pytest.raises(InterruptProcessingException):
        run_trainer(name="resumed", **settings)
    assert len(torch.load(adapter_directory / "resumed.checkpoint")["losses"]) == 3
    with pytest.raises(RuntimeError, match=r"other settings \(steps was 6\)"):
        run_trainer(name="resumed", **settings | {"steps": 7})
    step_actions[3] = lambda: pytest.fail("the run restarted")
    run_trainer(name="resumed", **settings)
    assert have_equal_weights(adapter_directory, "uninterrupted", "resumed")
    assert not (adapter_directory / "resumed.checkpoint").exists()
    assert not getattr(comfy.model_management, "in_training", False)


def test_gradient_checkpointing_and_ddit_loader_do_not_change_adapter(adapter_directory):
    run_trainer(name="plain", gradient_checkpointing=False)
    run_trainer(apply_ddit_loader(build_mini_flux_graph(64).model, "fast"), name="checkpointed")
    assert have_equal_weights(adapter_directory, "plain", "checkpointed")


@pytest.mark.parametrize("form", ["matched", "paper"])
def test_wan_trains_in_both_forms_and_worse_adapter_is_reported(form, adapter_directory, caplog):
    graph = build_mini_wan_graph(64, frames=2)
    model, _ = run_trainer(
        graph.model, load_mini("mini-wan")[1], form=form, frames=5, optimizer="adamw", learning_rate=0.001
    )
    assert count_low_resolution_steps(graph.sample_with_trace(model)[1])
    assert ("worse than built-in on large patches" in caplog.text) == (form == "paper")


def test_each_prompt_is_encoded_once_and_aspect_ratios_vary(adapter_directory):
    class CountingClip(loading.RandomClip):
        def encode_from_tokens_scheduled(self, seed):
            seeds.append(seed)
            return build_random_prompt(seed)

    seeds, shapes, graph = [], set(), build_tiny_graph("FLUX.1 dev")
    with graph.model.model.diffusion_model.register_forward_pre_hook(lambda _, args: shapes.add(args[0].shape[-2:])):
        run_trainer(graph.model, CountingClip(token_count=6), prompts="a\nb\nc", width=256, height=256, steps=20)
    assert sorted(filter(None, seeds)) == [97, 98, 99] and 0 in seeds
    assert len({height / width for height, width in shapes}) >= 3


def test_existing_file_is_never_overwritten(adapter_directory, step_actions):
    (adapter_directory / "a.safetensors").write_text("user data")
    step_actions[2] = lambda: (adapter_directory / "b.safetensors").write_text("user data")
    for name in "ab":
        with pytest.raises(RuntimeError, match="already exists"):
            run_trainer(name=name, **build_minimal_inputs())
        assert (adapter_directory / f"{name}.safetensors").read_text() == "user data"
    assert len(torch.load(adapter_directory / "b.checkpoint")["losses"]) == 6


@pytest.mark.parametrize("advice", ["Lower learning_rate", "ran out of memory"])
def test_failure_gives_advice_and_keeps_checkpoint(advice, adapter_directory, step_actions):
    def raise_or_return_nan(_module, _inputs, output):
        if advice == "ran out of memory":
            raise torch.cuda.OutOfMemoryError
        return output * torch.nan

    inputs = build_minimal_inputs()
    step_actions[3] = lambda: inputs["model"].model.diffusion_model.txt_in.register_forward_hook(raise_or_return_nan)
    with pytest.raises(RuntimeError, match=rf"{advice}.*a\.checkpoint is kept"):
        run_trainer(**inputs)
    state = torch.load(adapter_directory / "a.checkpoint")
    assert len(state["losses"]) == 2 and all(tensor.isfinite().all() for tensor in state["adapter"].values())


def test_invalid_input_error_names_cause(adapter_directory):
    (adapter_directory / "truncated.checkpoint").write_bytes(b"PK\x03\x04")
    for inputs, cause in [
        ({"model": build_tiny_graph("SD3").model}, "only FLUX and Wan"),
        ({"model": build_mini_flux_graph().model, "sizes": "auto"}, "under 128 px"),
        ({"name": "truncated"}, "damaged"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            run_trainer(**inputs)


def build_command(directory, name, *extra_options):
    options = [f"--{key.replace('_', '-')}={value}" for key, value in QUICK_SETTINGS.items()]
    options += ["--model=mini-flux", f"--folder={directory}", f"--name={name}"]
    return ["-m", "ddit_core", "train", *["--cpu"] * comfy.model_management.cpu_mode(), *options, *extra_options]


def test_command_resumes_after_sigkill_and_sigint_and_matches_node(adapter_directory):
    (adapter_directory / "prompts.txt").write_bytes(b"\xef\xbb\xbfred star\r\n\r\nblue ring\r\ngreen square\r\n")
    command = [
        sys.executable,
        *build_command(adapter_directory, "command", "--steps=24", f"--prompts={adapter_directory / 'prompts.txt'}"),
    ]
    with subprocess.Popen(command, cwd=ROOT) as process:
        while process.poll() is None and not (adapter_directory / "command.checkpoint").exists():
            time.sleep(0.02)
        process.kill()
    killed_step = len(torch.load(adapter_directory / "command.checkpoint")["losses"])
    with subprocess.Popen([*command, "--checkpoint-every=99"], cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Step" in line)
        process.send_signal(signal.SIGINT)
        assert "The same command resumes" in process.stderr.read()
    assert killed_step < len(torch.load(adapter_directory / "command.checkpoint")["losses"]) < 24
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "Resumed at step" in output and "built-in's" in output and (adapter_directory / "command.loss.png").exists()
    run_trainer(build_mini_flux_graph().model, name="node", steps=24, prompts="red star\nblue ring\ngreen square")
    assert have_equal_weights(adapter_directory, "command", "node")


def test_two_processes_train_one_adapter_through_accelerate(adapter_directory):
    port = find_free_port()
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        "--num_machines=1",
    ]
    launcher += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*launcher, *build_command(adapter_directory, "two", "--cpu")],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("Saved two.safetensors") == 1
    assert b'processes\\": 2' in (adapter_directory / "two.safetensors").read_bytes()[:20_000]
    run_trainer(build_mini_flux_graph().model, name="single")
    assert not have_equal_weights(adapter_directory, "two", "single")  # the second process's data changed the result


def test_command_reports_speed_of_random_model(adapter_directory, monkeypatch, capsys):
    for name in ("hidden_size", "num_heads"):
        monkeypatch.delitem(loading.FLUX_DEV_CONFIG, name)
    monkeypatch.setitem(loading.FLUX_DEV_CONFIG, "depth", 1)
    monkeypatch.setitem(loading.FLUX_DEV_CONFIG, "depth_single_blocks", 1)
    monkeypatch.setitem(loading.RANDOM_MODELS, "random-flux", ("mini-flux", loading.FLUX_DEV_CONFIG, 4))
    cli.main(
        build_command(adapter_directory, "a", "--model=random-flux", "--fp8", "--shift=2", "--steps=1", "--cfg=1")[2:]
    )
    assert "samples a second" in capsys.readouterr().out
    assert b"shift 2.00" in (adapter_directory / "a.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--model=nothing.safetensors"], "There is no file nothing.safetensors"),
        ([f"--model={WEIGHTS_DIRECTORY / 'mini-wan.safetensors'}"], "Name its files with --clip"),
        (
            [f"--model={WEIGHTS_DIRECTORY / 'mini-vae.safetensors'}", f"--clip={ROOT / 'LICENSE'}"],
            "ComfyUI cannot load",
        ),
        (["--prompts=nothing.txt"], "Cannot read the prompts"),
        (["--steps=0"], "steps must be between"),
        (["--comfyui=."], "is not a ComfyUI folder"),
    ],
)
def test_command_error_names_cause(options, cause, adapter_directory):
    with pytest.raises(SystemExit, match=cause):
        cli.main(build_command(adapter_directory, "a", *options)[2:])
