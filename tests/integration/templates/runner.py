"""Executes a template in ComfyUI's executor, and records each sampler run through ComfyUI's wrapper API."""

import asyncio
import logging
import sys
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from unittest.mock import Mock, patch

import execution
import nodes
import pytest
import torch
from comfy.patcher_extension import WrappersMP

from .stubs import STUB_NODES, register_node

SAVED_INPUTS = {"SaveImage": "images", "SaveImageAdvanced": "images", "SaveVideo": "video"}


@dataclass
class NetworkCall:
    sigma: float
    latent_width: int
    batch_size: int
    returned: bool = False


@dataclass
class SamplerRun:
    node_id: str  # of the sampler or guider
    step_count: int
    latent_shapes: list  # video and audio for a packed latent
    calls: list[NetworkCall] = field(default_factory=list)
    log_messages: list[str] = field(default_factory=list)
    uses_vae: bool = False
    first_denoised: torch.Tensor | None = None
    latent: torch.Tensor | None = None


@dataclass
class ExecutionResult:
    runs: list[SamplerRun] = field(default_factory=list)
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)  # the images and audio that would be saved


active_results = {}  # by execution_id


@contextmanager
def register_nodes():
    """Register the templates' nodes and the stubs, and restore the registry on exit."""
    # Nodes import `server` only for PromptServer.instance.
    server_module = SimpleNamespace(PromptServer=SimpleNamespace(instance=get_executor().server))
    with patch.dict(nodes.NODE_CLASS_MAPPINGS), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(sys.modules, "server", server_module)
        asyncio.run(nodes.init_builtin_extra_nodes())
        nodes.NODE_CLASS_MAPPINGS.update(STUB_NODES)
        yield
    get_executor.cache_clear()


@contextmanager
def capture_log_messages(messages):
    handler, logger = logging.Handler(), logging.getLogger()
    handler.emit = lambda record: messages.append(record.getMessage())
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        logger.removeHandler(handler)


@contextmanager
def record_network_calls(network, calls):
    def record_call(_, args, kwargs):
        x = args[0][0] if isinstance(args[0], list | tuple) else args[0]
        calls.append(NetworkCall(float(kwargs["transformer_options"]["sigmas"][0]), x.shape[-1], len(x)))

    def record_return(*_):
        calls[-1].returned = True

    with network.register_forward_pre_hook(record_call, with_kwargs=True), network.register_forward_hook(record_return):
        yield


@register_node("RecordSampling", "MODEL")
def record_sampling(model, vae, node_id, execution_id):
    """A new `execution_id` also keeps the executor from reusing a cached sampler result."""

    def record_run(executor, noise, latent_image, sampler, sigmas, denoise_mask, callback, *args, **kwargs):
        def record_step(step, denoised, *rest):
            if run.first_denoised is None:
                run.first_denoised = executor.class_obj.inner_model.process_latent_out(denoised.clone())
            callback(step, denoised, *rest)

        run = SamplerRun(node_id, len(sigmas) - 1, kwargs["latent_shapes"])
        active_results[execution_id].runs.append(run)
        decode_count = vae.first_stage_model.decode_count
        network = executor.class_obj.model_patcher.model.diffusion_model  # `model` would form a reference cycle
        with record_network_calls(network, run.calls), capture_log_messages(run.log_messages):
            latent = executor(noise, latent_image, sampler, sigmas, denoise_mask, record_step, *args, **kwargs)
        run.latent, run.uses_vae = latent.clone(), vae.first_stage_model.decode_count > decode_count
        return latent

    model = model.clone()
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "record_sampling", record_run)
    return (model,)


@register_node("RecordOutput", "*", is_output=True)
def record_output(value, node_id, execution_id):
    outputs = active_results[execution_id].outputs
    if isinstance(value, torch.Tensor):
        outputs[f"{node_id} images"] = value
    else:
        video = value.get_components()
        outputs[f"{node_id} images"] = video.images
        if video.audio:
            outputs[f"{node_id} audio"] = video.audio["waveform"]
    return (value,)


def find_sampling_nodes(prompt):
    """Return the ids of the samplers and guiders that have a `model` input."""
    return [
        node_id
        for node_id, node in prompt.items()
        if "model" in node["inputs"] and ("Sampler" in node["class_type"] or "Guider" in node["class_type"])
    ]


def instrument_prompt(prompt, presets, execution_id):
    """Insert DDiT Loader before each node in `presets`, and a recorder before every sampling node and save node."""
    prompt = {node_id: node | {"inputs": dict(node["inputs"])} for node_id, node in prompt.items()}
    decoders = (node for node in prompt.values() if node["class_type"] in ("VAEDecode", "VAEDecodeTiled"))
    vae_link = next(decoders)["inputs"]["vae"]

    def insert_model_node(node_id, class_type, /, **inputs):
        inputs |= {"model": prompt[node_id]["inputs"]["model"], "vae": vae_link}
        prompt[f"{node_id}-{class_type}"] = {"class_type": class_type, "inputs": inputs}
        prompt[node_id]["inputs"]["model"] = [f"{node_id}-{class_type}", 0]

    for node_id in find_sampling_nodes(prompt):
        if node_id in presets:
            insert_model_node(node_id, "DDiTLoader", adapter="built-in", preset=presets[node_id])
        insert_model_node(node_id, "RecordSampling", node_id=node_id, execution_id=execution_id)
    for node_id, node in prompt.items():
        if input_name := SAVED_INPUTS.get(node["class_type"]):
            node["class_type"] = "RecordOutput"
            node["inputs"] = {"value": node["inputs"][input_name], "node_id": node_id, "execution_id": execution_id}
    return prompt


@cache
def get_executor():
    """One executor serves all prompts, as in a server, so a template's conditioning is computed once."""
    server = SimpleNamespace(client_id=None, last_node_id=None, send_sync=Mock(), send_progress_text=Mock())
    server.prompt_queue = execution.PromptQueue(server)
    return execution.PromptExecutor(server, cache_args={"lru": 0, "ram": 0, "ram_inactive": 0})


def execute_prompt(prompt, presets):
    """`presets` maps ids from find_sampling_nodes to DDiT presets. The other sampling nodes get no DDiT Loader."""
    execution_id, executor = str(uuid.uuid4()), get_executor()
    prompt = instrument_prompt(prompt, presets, execution_id)
    output_ids = [node_id for node_id, node in prompt.items() if node["class_type"] == "RecordOutput"]
    _, error, _, node_errors = asyncio.run(execution.validate_prompt(execution_id, prompt, output_ids))
    assert not error and not node_errors, (error, node_errors)
    with patch.dict(active_results, {execution_id: ExecutionResult()}):
        status = executor.execute(prompt, execution_id, {}, output_ids) or executor  # 0.3.75 returns None
        _, details = status.status_messages[-1]
        assert status.success, "{node_type}: {exception_message}\n".format(**details) + "".join(details["traceback"])
        return active_results[execution_id]
