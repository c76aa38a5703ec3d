"""`ddit train`. It imports torch only after ComfyUI has chosen its allocator."""

import argparse
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..demo import ADAPTERS_DIRECTORY
from ..training.settings import TrainingSettings
from ..utils.comfyui import start_comfyui
from ..utils.errors import DDiTError
from ..utils.prompts import read_prompts
from .arguments import add_model_options, add_settings, get_setting_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("--folder", type=Path, help="where to save (default: ComfyUI's ddit model folder)")
    parser.add_argument("--vae", nargs="?", const="", help="train a latent upscaler with this VAE or the checkpoint's")
    parser.add_argument("--lifter-for", type=Path, metavar="ADAPTER", help="only add a latent upscaler to a copy of it")
    parser.add_argument("--lifter-from", type=Path, metavar="ADAPTER", help="take its latent upscaler, and need no VAE")
    add_settings(parser, TrainingSettings)


def _init_process_group(cpu: bool) -> None:
    """Join the processes of `torchrun` or `accelerate launch`. This selects the GPU, so it precedes ComfyUI's start."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        import torch

        if uses_cuda := not cpu and torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.distributed.init_process_group("nccl" if uses_cuda and torch.distributed.is_nccl_available() else "gloo")


@contextmanager
def _interrupt_on_signals() -> Iterator[None]:
    """Turn the first SIGINT or SIGTERM into ComfyUI's interrupt, which saves a checkpoint. A second one exits."""
    import comfy.model_management

    def handle_signal(number: int, _frame: object) -> None:
        signal.signal(number, old_handlers[number])
        comfy.model_management.interrupt_current_processing()

    old_handlers = {int(number): signal.signal(number, handle_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except comfy.model_management.InterruptProcessingException:
        raise KeyboardInterrupt from None
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


def run_command(args: argparse.Namespace) -> None:
    settings = TrainingSettings(**get_setting_overrides(args, TrainingSettings))
    prompts = args.prompts and read_prompts(args.prompts)
    start_comfyui(args.comfyui, args.cpu, is_training=True, on_allocator_set=lambda: _init_process_group(args.cpu))

    from torch import distributed

    from ..adapter.directory import get_adapter_directories, register_adapter_directories
    from ..demo.dataset import get_dataset
    from ..training.jobs import add_latent_upscaler, train_adapter
    from ..training.process_group import ProcessGroup
    from ..training.teacher import Teacher
    from ..ui.charts import draw_loss
    from .loading import format_peak_memory, load_models

    register_adapter_directories(ADAPTERS_DIRECTORY)
    output_directory = args.folder or get_adapter_directories()[0]
    needs_vae = args.vae is not None or bool(args.lifter_for)
    model, clip, vae = load_models(args.model, args.clip, args.fp8, args.shift, args.vae, needs_vae)
    if needs_vae and vae is None:
        raise DDiTError(f"{args.model} has no VAE, so it cannot train a latent upscaler.")
    teacher = Teacher(model, clip, settings, vae if needs_vae else None)
    prompts = prompts or get_dataset(clip).get_training_prompts()
    if args.lifter_for:
        path, errors = add_latent_upscaler(teacher, prompts, output_directory, args.lifter_for)
        print(errors, path, sep="\n")
        return
    is_distributed = distributed.is_available() and distributed.is_initialized()
    group = ProcessGroup(distributed.get_rank(), distributed.get_world_size()) if is_distributed else ProcessGroup()
    with _interrupt_on_signals():
        result = train_adapter(teacher, prompts, output_directory, group=group, upscaler_source=args.lifter_from)
    if group.rank == 0:
        draw_loss(result).save(chart_path := result.path.with_suffix(".loss.png"))
        print(result.summary, result.path, chart_path, sep="\n")
        if result.samples_per_second:
            print(f"{result.samples_per_second:.2f} samples a second{format_peak_memory(model)}")
