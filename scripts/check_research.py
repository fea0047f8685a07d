#!/usr/bin/env python3
"""Checks the examples that train on the digits against PyTorch, and a log against TensorBoard's own reader.

    check_research.py TARGET [DEVICES...]

TARGET is a folder with `consort` and `examples`. Each example is run on every list of devices, by default one CPU and
three. It must follow PyTorch's losses from the same weights and batches, and resume bit for bit. Needs torch,
safetensors and tensorboard.
"""

import copy
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import Tensor, nn

STEPS, TOLERANCE = 30, 1e-4
Weights = dict[str, Tensor]
Batches = list[list[Tensor]]
Losses = Iterator[list[Tensor]]


def load(model: nn.Module, weights: Weights, part: str) -> None:
    prefix = f"{part}.model."
    model.load_state_dict({name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)})


def minimize(loss: Tensor, optimizer: torch.optim.Optimizer, clip: float | None = None) -> None:
    optimizer.zero_grad()
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
    optimizer.step()


class UNet(nn.Module):
    def __init__(self) -> None:
        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.SiLU())

        super().__init__()
        self.time, self.up = nn.Linear(16, 16), nn.ConvTranspose2d(32, 16, 4, 2, 1)
        self.top, self.down, self.bottom = block(1, 16), block(16, 32, 2), block(32, 32, 2)
        self.head = block(32, 16).append(nn.Conv2d(16, 1, 3, 1, 1))

    def forward(self, images: Tensor, levels: Tensor, noise: Tensor) -> Tensor:
        signal = (1 - torch.linspace(1e-3, 0.1, 100)).cumprod(0)[levels].view(-1, 1, 1, 1)
        angles = levels[:, None] * torch.linspace(0, -5, 8).exp()
        time = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        top = self.top(images * signal.sqrt() + noise * (1 - signal).sqrt()) + time[..., None, None]
        down = self.down(top)
        bottom = F.interpolate(self.bottom(down), [4, 4], mode="bilinear")
        return F.mse_loss(self.head(torch.cat([self.up(bottom + down), top], 1)), noise)


def diffusion(weights: Weights, batches: Batches) -> Losses:
    model = UNet()
    load(model, weights, "unet")
    average = copy.deepcopy(model)
    blend = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 1000)
    for batch in batches:
        minimize(loss := model(*batch), optimizer, clip=1)
        schedule.step()
        blend(list(average.parameters()), list(model.parameters()), None)
        yield [loss, average(*batch)]


def wgan_gp(weights: Weights, batches: Batches) -> Losses:
    first = nn.Sequential(nn.ELU(), nn.Unflatten(1, (32, 2, 2)))
    doubling = [nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.ELU(), nn.ConvTranspose2d(16, 1, 4, 2, 1), nn.Tanh()]
    generator = nn.Sequential(nn.Linear(16, 128), first, *doubling)
    halving = [nn.Conv2d(1, 16, 4, 2, 1), nn.SiLU(), nn.Conv2d(16, 32, 4, 2, 1)]
    critic = nn.Sequential(*halving, nn.Sequential(nn.SiLU(), nn.Flatten()), nn.Linear(128, 1, bias=False))
    load(generator, weights, "generator")
    load(critic, weights, "critic")
    for_generator = torch.optim.RMSprop(generator.parameters(), 2e-4)
    for_critic = torch.optim.AdamW(critic.parameters(), 1e-3, (0.5, 0.9))
    for real, latents, shares in batches:
        fake = generator(latents).detach()
        between = (real * shares + fake * (1 - shares)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        minimize(critic_loss := (critic(fake) - critic(real)).mean() + 10 * penalty, for_critic)
        minimize(generator_loss := -critic(generator(latents)).mean(), for_generator)
        yield [critic_loss, generator_loss]


def contrastive(weights: Weights, batches: Batches) -> Losses:
    model = nn.ModuleDict({"lstm": nn.LSTM(8, 32, 2, batch_first=True, bidirectional=True)})
    model["projection"] = nn.Linear(64, 16)
    model.log_scale = nn.Parameter(torch.zeros([]))
    load(model, weights, "encoder")
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for views in batches:
        left, right = (F.normalize(model["projection"](model["lstm"](view[:, 0])[0].mean(1))) for view in views)
        scores, matches = left @ right.T * model.log_scale.exp(), torch.arange(len(left))
        one, other = (F.cross_entropy(each, matches, label_smoothing=0.1) for each in [scores, scores.T])
        minimize(loss := (one + other) / 2, optimizer)
        yield [loss]


def optimizers(weights: Weights, batches: Batches) -> Losses:
    """PyTorch has no Lion, and its Muon computes in bf16, so both are written out."""
    model = nn.Sequential(nn.Linear(64, 96), nn.Mish(), nn.Linear(96, 32), nn.Mish(), nn.Linear(32, 10))
    load(model, weights, "classifier")
    momenta = {name: torch.zeros_like(x) for name, x in model.named_parameters()}
    for updates, (images, labels) in enumerate(batches):
        model.zero_grad()
        (loss := F.cross_entropy(model(images), labels)).backward()
        factor = 1 / (1 + updates / 100)
        for name, x in model.named_parameters():
            if name in ["0.weight", "2.weight"]:
                direction = momenta[name].mul_(0.95).add_(x.grad) * 0.95 + x.grad
                direction = direction / direction.norm()
                for _ in range(5):
                    gram = direction @ direction.T
                    direction = 3.4445 * direction + (2.0315 * gram @ gram - 4.7750 * gram) @ direction
                step = 0.02 * (0.1 * x.data + direction * max(1, x.shape[0] / x.shape[1]) ** 0.5)
            else:
                step = 1e-3 * momenta[name].lerp(x.grad, 0.1).sign()
                momenta[name].lerp_(x.grad, 0.01)
            x.data -= factor * step
        yield [loss]


def output(*command: object) -> list[str]:
    return subprocess.run(
        [str(word) for word in command], stdout=subprocess.PIPE, text=True, check=True
    ).stdout.splitlines()


def check_example(program: Path, devices: str, reference: Callable[[Weights, Batches], Losses], work: Path) -> None:
    def run(folder: str, steps: int, *flags: object) -> list[list[float]]:
        lines = output(program, "--devices", devices, "--checkpoint", work / folder, "--steps", steps, *flags)
        return [json.loads(line.split(": ")[1]) for line in lines]

    def saved(folder: str) -> Weights:
        return load_file(work / folder / "checkpoint.safetensors")

    run("start", 0)
    ours = run("whole", STEPS, "--record", work / "batches.safetensors")
    tensors = [x for _, x in sorted(load_file(work / "batches.safetensors").items())]
    each = len(tensors) // STEPS
    theirs = reference(saved("start"), [tensors[step * each :][:each] for step in range(STEPS)])
    pairs = [pair for step in zip(ours, theirs, strict=True) for pair in zip(*step, strict=True)]
    worst = torch.tensor([abs(own - other.item()) for own, other in pairs]).max().item()
    print(f"{program.name} on {devices}: losses from {ours[0]} to {ours[-1]}, at most {worst:.1e} from PyTorch's")
    assert worst <= TOLERANCE
    assert run("resumed", 11) + run("resumed", STEPS) == ours, "the resumed run has other losses"
    whole, resumed = saved("whole"), saved("resumed")
    assert whole.keys() == resumed.keys() and all(torch.equal(whole[name], resumed[name]) for name in whole)


def check_log(consort: Path, work: Path) -> None:
    """The run is set back to an earlier checkpoint, as after a kill, so the reader must drop the steps that it repeats."""
    train = [consort, "train", "--log", work / "log", "--validate", "--json", "--checkpoint", work / "run"]
    checkpoint = work / "run/checkpoint.safetensors"
    output(consort, "train", "--checkpoint", work / "run", "--epochs", 1)
    earlier = checkpoint.read_bytes()
    checkpoint.unlink()
    lines = output(*train, "--epochs", 2)[:12]
    checkpoint.write_bytes(earlier)
    steps = [json.loads(line) for line in lines + output(*train, "--epochs", 3)[:-1]]
    log = EventAccumulator(str(work / "log"), {"histograms": 0}).Reload()
    for tag, key in [("train/loss", "loss"), ("validation/loss", "validation_loss")]:
        wanted = [(step["step"], torch.tensor(step[key]).item()) for step in steps if key in step]
        assert [(event.step, event.value) for event in log.Scalars(tag)] == wanted, tag
    served = plugin_event_accumulator.EventAccumulator(str(work / "log")).Reload()
    assert [event.step for event in served.Tensors("train/loss")] == [step["step"] for step in steps]
    weights = load_file(checkpoint)["model.fc1.weight"]
    *before, last = (event.histogram_value for event in log.Histograms("weights/fc1.weight"))
    assert (len(before), last.min, last.max) == (2, weights.min().item(), weights.max().item())
    assert last.bucket == torch.histc(weights.double(), 64).tolist()
    print(f"TensorBoard reads {len(steps)} steps of {len(log.Tags()['scalars'])} scalars, and the histograms")


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    target = Path(sys.argv[1])
    for reference in [diffusion, wgan_gp, contrastive, optimizers]:
        for devices in sys.argv[2:] or ["cpu:0", "cpu:0,cpu:1,cpu:2"]:
            with tempfile.TemporaryDirectory() as work:
                check_example(target / "examples" / reference.__name__, devices, reference, Path(work))
    with tempfile.TemporaryDirectory() as work:
        check_log(target / "consort", Path(work))


main()
