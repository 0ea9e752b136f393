"""Does unusual things that stock Paddle allows, three times: as stock, with room, and with all that can move moved.

It prints, for each habit, the three results and whether anything moved.
"""

import contextlib
import copy
import hashlib
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import paddle_memsafe
from paddle_memsafe.guards.offloading import Offloader
from paddle_memsafe.integrations.frameworks.paddle.offload.links import Link

HABITS = {}


def habit(function):
    HABITS[function.__name__] = function
    return function


def network():
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(16, 16), nn.Tanh())))


def batch(shape=(32, 16), stop_gradient=False):
    return paddle.to_tensor(np.random.normal(size=shape).astype("float32"), stop_gradient=stop_gradient)


def finish(model, loss):
    loss.backward()
    return [weight.grad for weight in model.parameters() if weight.grad is not None]


@habit
def gradient_penalty(model):
    x = batch()
    (slope,) = paddle.grad(model(x).sum(), x, create_graph=True)
    (curve,) = paddle.grad(slope.square().sum(), x, retain_graph=True)
    return [curve, *finish(model, slope.square().mean() + model(batch()).mean())]


@habit
def accumulation(model):
    return [finish(model, loss) for loss in [model(batch()).square().mean() for _ in range(12)]][-1]


@habit
def update_between_forward_and_backward(model):
    """As in a GAN. Stock reads the new weights in the second backward pass."""
    optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())
    first, second = model(batch()).mean(), model(batch()).square().mean()
    first.backward()
    optimizer.step()
    return finish(model, second)


def changed_by(change):
    """A saved tensor is changed before the backward pass. Stock either refuses, or reads the new values."""

    def run(model):
        x, new = batch(stop_gradient=True), batch(stop_gradient=True)
        loss = model(x).square().mean()
        change(x, new)
        return finish(model, loss)

    return run


HABITS["unchanged"] = changed_by(lambda x, new: None)
HABITS["changed by set_value"] = changed_by(lambda x, new: x.set_value(new))
HABITS["changed by copy_"] = changed_by(lambda x, new: x.copy_(new, True))
HABITS["changed by an index"] = changed_by(lambda x, new: x.__setitem__(0, new[0]))


@habit
def address_reused(model):
    """A saved tensor is given other memory while its unused graph lives on. The next batch gets its old address."""
    x = batch(stop_gradient=True)
    unused = x @ model[0].weight
    batch(stop_gradient=True)._share_buffer_to(x)
    return [unused, *finish(model, model(batch()).square().mean())]


@habit
def memory_released(model):
    x = batch(stop_gradient=True)
    unused = x @ model[0].weight
    x._clear_data()
    return [unused, *finish(model, model(batch()).square().mean())]


@habit
def lists_and_missing_inputs(model):
    parts = paddle.split(model(batch()), 4)
    y = nn.functional.layer_norm(paddle.concat([part.tanh() for part in parts]), 16)
    y = paddle.einsum("ab,cb->ac", y, paddle.stack(parts).sum(0)).max(1) + paddle.add_n(parts).prod(0).mean()
    return finish(model, paddle.where(y > 0, y, y * y).mean() + (y[:0] * y[:0]).sum() + y.mean().exp())


@habit
def views_and_types(model):
    y = model(batch())
    y = y.t().sin().t() * y[:, ::2].tile([1, 2]) + y[:16].cos().sum() + y[16:].exp().mean() + y[:1].expand_as(y) * y
    return finish(model, paddle.as_complex(y.reshape([-1, 2])).abs().astype("float64").square().mean())


@habit
def sparse_gradient(model):
    table = nn.Embedding(10, 16, sparse=True)
    return finish(model, model(table(paddle.to_tensor([1, 2, 2, 7]))).square().mean())


@habit
def sparse_tensor(model):
    y = paddle.sparse.tanh(model(batch()).to_sparse_coo(2))
    return finish(model, y.to_dense().square().mean())


@habit
def recurrent(model):
    lstm, cell = nn.LSTM(16, 16, 2, direction="bidirect", dropout=0.2), nn.RNN(nn.GRUCell(32, 8))
    y = cell(lstm(model(batch((4, 5, 16))))[0])[0]
    return finish(nn.LayerList([model, lstm, cell]), y.square().mean())


@habit
def spectral_norm_twice(model):
    layer = nn.utils.spectral_norm(nn.Linear(16, 16))
    return finish(nn.LayerList([model, layer]), model(layer(batch())).mean() - model(layer(batch())).square().mean())


@habit
def frozen_statistics(model):
    norm = nn.BatchNorm1D(16)
    return finish(model, (model(norm(model(batch()))) * norm(batch())).mean())


@habit
def static_whole(model):
    static = paddle.jit.to_static(network(), full_graph=True)
    return finish(model, model(static(model(batch()))).square().mean())


def _mixed(x, y):
    return (x * y + 1).tanh() if x.sum() > 0 else nn.functional.relu(x - y)


@habit
def static_in_parts(model):
    static = paddle.jit.to_static(_mixed, full_graph=False)
    return finish(model, model(static(model(batch()), batch())).square().mean())


@habit
def export_before_backward(model):
    loss = model(batch()).square().mean()
    paddle.jit.save(copy.deepcopy(model), "exported", [paddle.static.InputSpec([None, 16])])
    return [paddle.jit.load("exported")(batch()), *finish(model, loss)]


@habit
def copies_and_averages(model):
    loss = model(batch()).square().mean()
    teacher = copy.deepcopy(model)
    teacher.set_state_dict(pickle.loads(pickle.dumps({k: v.numpy() for k, v in model.state_dict().items()})))
    for average, weight in zip(teacher.parameters(), model.parameters()):
        average.set_value(0.9 * average + 0.1 * weight)
    teacher.eval()
    seen = teacher(batch())
    return [seen, *finish(model, loss + (model(batch()) * seen.detach()).mean())]


@habit
def paddles_recompute(model):
    return finish(model, model(recompute(model, model(batch()), preserve_rng_state=False)).square().mean())


@habit
def paddles_recompute_with_hooks(model):
    y = recompute(model, model(batch()), preserve_rng_state=False, use_reentrant=False)
    return finish(model, model(y).square().mean())


class Square(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient * context.saved_tensor()[0]


@habit
def threads(model):
    def train(own, x):
        return [finish(own, own(Square.apply(own(x))).mean()) for _ in range(4)][-1]

    with ThreadPoolExecutor(3) as pool:
        found = pool.map(train, [copy.deepcopy(model) for _ in range(3)], [batch() for _ in range(3)])
        return [gradient for gradients in found for gradient in gradients]


@habit
def backward_in_another_thread(model):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(finish, model, model(batch()).mean()).result()


@habit
def step_after_an_error(model):
    y = model(batch()).tanh()
    loss = model(y).mean()
    y.detach().scale_(2.0)
    with contextlib.suppress(RuntimeError):
        loss.backward()
    model.clear_gradients()
    return finish(model, model(batch()).mean())


@habit
def optimizer_made_inside_own_hooks(model):
    with paddle.autograd.saved_tensors_hooks(lambda tensor: tensor.numpy(), paddle.to_tensor):
        paddle.optimizer.SGD(parameters=model.parameters())
        y = model(batch())
    return finish(model, model(y).mean())


@habit
def mixed_precision(model):
    """The simulated card has few float16 kernels. Of those that save their input, `atan2` is one."""
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    scaler = paddle.amp.GradScaler(init_loss_scaling=2.0**30, decr_every_n_nan_or_inf=1, decr_ratio=2.0**-20)
    first = model[0].weight.numpy()
    for step in range(2):
        with paddle.amp.auto_cast(custom_white_list={"atan2"}, custom_black_list={"matmul", "matmul_v2", "linear_v2"}):
            angle = paddle.atan2(model(batch()), model(batch()))
            loss = model(angle.astype("float32")).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        assert angle.dtype == paddle.float16
        assert (model[0].weight.numpy() == first).all() == (step == 0)  # the first step overflows, and is skipped
    return model.parameters()


def result_of(run):
    paddle.seed(0)
    np.random.seed(0)
    model = network()
    paddle.optimizer.SGD(parameters=model.parameters())  # offloading begins when a training is in sight
    try:
        tensors = run(model)
    except Exception as error:
        print(run, repr(error)[:500], file=sys.stderr)
        return type(error).__name__
    assert tensors, "there are no gradients"
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def main(names):
    found = {name: {"stock": result_of(HABITS[name])} for name in names}
    with paddle.autograd.saved_tensors_hooks(lambda tensor: tensor.numpy(), paddle.to_tensor):
        paddle_memsafe.enable()  # it must wait until the user's hooks are gone
        paddle.optimizer.SGD(parameters=network().parameters())
    for name in names:
        found[name]["with room"] = result_of(HABITS[name])
        with (
            mock.patch.object(Offloader, "_headroom", return_value=1 << 50),
            mock.patch.object(Link, "to_host", autospec=True, side_effect=Link.to_host) as to_host,
        ):
            found[name]["without room"] = result_of(HABITS[name])
        found[name]["moves"] = to_host.call_count
        print(name, found[name], file=sys.stderr)
    print("RESULT", json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1:] or list(HABITS))
