"""What a loop does around its models."""

import copy
import types

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tests.fitting.kinds.job import B, C, D, Net, T, batch, kind, mlp
from tests.fitting.kinds.losses import ce


def loop(function=None, **options):
    """A kind from the body of a loop over one `mlp`."""

    def register(function):
        def run(job):
            model = mlp()
            for step in job.steps(model):
                function(job, model, *batch(), step)

        return kind(run, name=function.__name__, **options)

    return register(function) if function else register


@loop
def output_after_the_update(job, model, x, y, step):
    out = model(x)
    job.learn(ce(out, y))
    job.see(out=out, right=(out.argmax(-1) == y).sum())


@loop
def output_first_on_some_steps(job, model, x, y, step):
    out = model(x)
    if step == 3:
        job.see(out=out.tolist(), text=len(f"{out[0, 0, 0]:.3f}"))
    job.learn(ce(out, y))


@loop
def derived_before_and_used_after(job, model, x, y, step):
    out = model(x)
    shares = out.detach().softmax(-1)
    job.learn(ce(out, y))
    job.see(shares=shares)


@loop
def inputs_overwritten_after_forward(job, model, x, y, step):
    with torch.no_grad():
        out = model(x)
    x.zero_()
    job.see(loss=ce(out, y))


@loop
def evaluated_before_an_update(job, model, x, y, step):
    loss = ce(model(x), y)
    loss.backward()
    with torch.no_grad():
        before = model(x)
    job.update()
    job.see(loss=ce(before, y))


@loop
def evaluated_before_an_update_through_data(job, model, x, y, step):
    with torch.no_grad():
        before = model(x)
    for weight in model.parameters():
        weight.data.mul_(0.9)
    job.see(loss=ce(before, y))
    job.learn(ce(model(x), y))


@loop
def numpy_input_refilled(job, model, x, y, step):
    with torch.no_grad():
        out = model(x)
    x.numpy()[:] = 0
    job.see(loss=ce(out, y))
    job.learn(ce(model(x), y))


@loop
def skips_a_step(job, model, x, y, step):
    loss = ce(model(x), y)
    if step != 2:
        job.learn(loss)


@loop(scenario="edge")
def called_twice(job, model, x, y, step):
    first, second = model(x), model(x.flip(1))
    job.learn(ce(first, y) + F.mse_loss(first, second))


@loop
def fed_its_own_output(job, model, x, y, step):
    job.learn(ce(model(model(x)[..., :D]), y))


@loop(scenario="edge")
def two_backwards(job, model, x, y, step):
    out = model(x)
    ce(out, y).backward(retain_graph=True)
    job.see_gradients()
    job.learn(out.square().mean())


@loop
def same_loss_twice(job, model, x, y, step):
    loss = ce(model(x), y)
    loss.backward(retain_graph=True)
    job.learn(loss)


@loop
def gradients_by_autograd_grad(job, model, x, y, step):
    weights = list(model.parameters())[step % 2 :]
    for weight, gradient in zip(
        weights, torch.autograd.grad(ce(model(x), y), weights), strict=True
    ):
        weight.grad = gradient
    job.update()


@loop
def adversarial_examples(job, model, x, y, step):
    x.requires_grad_()
    (gradient,) = torch.autograd.grad(ce(model(x), y), x)
    job.learn(ce(model(x.detach() + gradient), y))


@loop
def gradient_of_the_output(job, model, x, y, step):
    out = model(x)
    loss = ce(out, y)
    out.retain_grad()
    job.learn(loss)
    job.see(gradient=[] if out.grad is None else out.grad)


@loop
def hook_added_after_the_loss(job, model, x, y, step):
    out = model(x)
    loss = ce(out, y)
    out.register_hook(lambda gradient: gradient * 2)
    job.learn(loss)


@loop
def gradient_with_respect_to_output(job, model, x, y, step):
    out = model(x)
    loss = ce(out, y)
    job.see(gradient=torch.autograd.grad(loss, out, retain_graph=True)[0])
    job.learn(loss)


@loop
def explicit_seed(job, model, x, y, step):
    model(x).backward(torch.randn(B, T, C))
    job.update()


@loop
def loss_weight_starts_at_zero(job, model, x, y, step):
    job.learn(ce(model(x), y) * (step % 2))


@loop
def sharpness_aware(job, model, x, y, step):
    ce(model(x), y).backward()
    job.update()
    job.learn(ce(model(x), y))


@loop(scenario="edge")
def inner_step_of_meta_learning(job, model, x, y, step):
    weights = dict(model.named_parameters())
    gradients = torch.autograd.grad(ce(model(x), y), list(weights.values()), create_graph=True)
    fast = {n: w - 0.1 * g for (n, w), g in zip(weights.items(), gradients, strict=True)}
    job.learn(ce(torch.func.functional_call(model, fast, (x,)), y))


@loop(scenario="edge")
def functional_call_with_other_weights(job, model, x, y, step):
    weights = {name: weight * 0.5 for name, weight in model.named_parameters()}
    job.learn(ce(torch.func.functional_call(model, weights, (x,)), y))


@loop
def func_grad(job, model, x, y, step):
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    job.see(**torch.func.grad(lambda w: ce(torch.func.functional_call(model, w, (x,)), y))(weights))


@loop
def inference_mode(job, model, x, y, step):
    with torch.inference_mode():
        out = model(x + 1)
        job.see(loss=ce(out, y), best=out.argmax(-1))
    job.learn(ce(model(x), y))


@loop
def loss_without_grad_first(job, model, x, y, step):
    out = model(x)
    with torch.no_grad():
        job.see(error=F.l1_loss(out, torch.zeros(B, T, C)))
    job.learn(ce(out, y))


@loop
def frozen_between_forward_and_backward(job, model, x, y, step):
    model[0].requires_grad_(False)
    out = model(x)
    model[0].requires_grad_(True)
    job.learn(ce(out, y))


@loop
def uneven_batches(job, model, x, y, step):
    rows = (B, B, 1, 23)[step]
    job.learn(ce(model(x[:rows]).squeeze(), y[:rows]))


@loop
def copied_output(job, model, x, y, step):
    with torch.no_grad():
        out = model(x)
    job.see(loss=ce(copy.deepcopy(out) if step == 3 else out, y), plain=type(out) is torch.Tensor)


@loop
def draws_between_forward_and_loss(job, model, x, y, step):
    out = model(x)
    job.learn(F.mse_loss(out, torch.randn(B, T, C)))


@kind(scenario="tight")
def teacher_and_student(job):
    student, teacher = mlp(), mlp().requires_grad_(False)
    for _ in job.steps(student, teacher):
        x, _ = batch()
        with torch.no_grad():
            target = teacher(x)
        job.learn(F.mse_loss(student(x), target))
        for mean, weight in zip(teacher.parameters(), student.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.1)


@kind
def critic_frozen_for_the_generator(job):
    generator, critic = mlp(D, D), mlp(D, 1)
    for _ in job.steps(generator, critic):
        x, _ = batch()
        fake = generator(x)
        (critic(fake.detach()).mean() - critic(x).mean()).backward()
        job.update(critic)
        critic.requires_grad_(False)
        loss = -critic(fake).mean()
        critic.requires_grad_(True)
        job.learn(loss)


@kind
def learnt_temperature_and_prompt(job):
    model = mlp()
    extra = nn.ParameterList([torch.ones(()), torch.zeros(T, D)])
    for _ in job.steps(model, extra):
        x, y = batch()
        job.learn(ce(model(x + extra[1]) / extra[0], y))


@kind
def setting_changed_before_the_backward(job):
    settings = {"scale": 1.0}
    model = Net(lambda self, x: self.body(x) * settings["scale"])
    for _ in job.steps(model):
        x, y = batch()
        out = model(x)
        settings["scale"] *= 0.5
        job.learn(ce(out, y))


@kind
def attribute_changed_before_the_loss(job):
    model = Net(lambda self, x: self.body(x) * self.scale, scale=1.0, seen=nn.Buffer(torch.ones(1)))
    for _ in job.steps(model):
        x, y = batch()
        out = model(x)
        model.scale *= 0.5
        model.seen += 1
        job.learn(ce(out, y))


@kind
def class_defined_in_the_cell(job):
    job.start()

    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = mlp(D, D), mlp()

        def encode(self, x):
            return self.first(x).tanh()

        def decode(self, z):
            return self.second(z)

    model = Coder()
    for step in range(1, 5):
        job.begin_step(step)
        x, y = batch()
        ce(model.decode(model.encode(x)), y).backward()
        job.update(model)


@loop
def averaged_weights_swapped_in_for_a_call(job, model, x, y, step):
    saved = [weight.data for weight in model.parameters()]
    for weight in model.parameters():
        weight.data = weight.data * (0.5 if step == 3 else 1)
    out = model(x)
    for weight, values in zip(model.parameters(), saved, strict=True):
        weight.data = values
    if step == 3:
        job.see(loss=ce(out, y))
    else:
        job.learn(ce(out, y))


@loop
def layer_replaced_after_the_forward(job, model, x, y, step):
    out = model(x)
    if step == 3:
        model[1] = nn.ReLU()
    job.learn(ce(out, y))


@loop
def hook_added_after_the_forward(job, model, x, y, step):
    out = model(x)
    if step == 3:
        model[1].register_forward_hook(lambda module, args, result: result * 2)
    job.learn(ce(out, y))


@loop
def hook_for_the_forward_only(job, model, x, y, step):
    with model[1].register_forward_hook(lambda module, args, result: result * 2):
        out = model(x)
    job.learn(ce(out, y))


@loop
def stock_layer_tuned_after_the_forward(job, model, x, y, step):
    if not step:
        model[1] = nn.LeakyReLU(0.1)
    out = model(x)
    if step == 3:
        model[1].negative_slope = 0.9
    job.learn(ce(out, y))


@loop
def backward_in_two_stages(job, model, x, y, step):
    out = model(x)
    cut = out.detach().requires_grad_()
    ce(cut, y).backward()
    out.backward(cut.grad)
    job.update()


@loop(scenario="edge")
def accumulated_with_a_kept_gradient(job, model, x, y, step):
    (ce(model(x), y) / 3).backward()
    job.see_gradients()


@loop(scenario="late")
def losses_summed_over_two_batches(job, model, x, y, step):
    total = ce(model(x), y)
    if step > 1:
        total = total + ce(model(x + 1), y)
    job.learn(total)


@loop
def backward_to_some_weights(job, model, x, y, step):
    ce(model(x), y).backward(inputs=list(model[-(step % 2)].parameters()))
    job.update()


@loop
def hessian_vector_product(job, model, x, y, step):
    loss = ce(model(x), y)
    if step > 1:
        (gradient,) = torch.autograd.grad(loss, model[0].weight, create_graph=True)
        loss = gradient.square().sum()
    job.learn(loss)


@loop
def batched_gradients(job, model, x, y, step):
    means = model(x).mean((0, 1))[:2]
    weight = model[0].bias
    job.see(rows=torch.autograd.grad(means, weight, torch.eye(2), is_grads_batched=True)[0])


@loop
def forward_mode_derivative(job, model, x, y, step):
    with torch.no_grad(), forward_ad.dual_level():
        out = model(forward_ad.make_dual(x, torch.ones_like(x)))
        tangent = forward_ad.unpack_dual(out).tangent
        job.see(tangent=[] if tangent is None else tangent)


@loop(scenario="edge")
def anomaly_detection_and_saved_on_cpu(job, model, x, y, step):
    with torch.autograd.set_detect_anomaly(step == 2), torch.autograd.graph.save_on_cpu():
        job.learn(ce(model(x), y))


@loop
def whole_model_checkpointed(job, model, x, y, step):
    job.learn(ce(checkpoint(model, x.requires_grad_(), use_reentrant=step % 2 == 0), y))
    job.see(gradient=x.grad)


@loop
def checkpointed_in_segments(job, model, x, y, step):
    job.learn(ce(checkpoint_sequential(model, 2, x, use_reentrant=False), y))


@loop
def stacked_outputs_and_properties(job, model, x, y, step):
    out = model(x)
    if step == 2:
        job.see(leaf=out.is_leaf, tied=out.grad_fn is not None, strides=out.stride())
    if step == 3:
        job.see(rows=torch.stack(list(out)), scores=torch.tensor(out.tolist()))
    job.learn(ce(out, y))


@loop
def input_gradient_asked_for_later(job, model, x, y, step):
    out = model(x)
    x.requires_grad_()
    job.learn(ce(out, y))
    job.see(gradient=[] if x.grad is None else x.grad)


@loop
def targets_refilled_through_numpy(job, model, x, y, step):
    target = torch.randn(B, T, C)
    error = model(x) - target
    if step == 3:
        target.numpy()[:] = 0
    job.learn(error.square().mean())


@kind
def global_switch_around_one_call(job):
    switch = types.ModuleType("switch")
    model = Net(lambda self, x: self.body(x) * switch.scale)
    for step in job.steps(model):
        x, y = batch()
        switch.scale = 0.5 if step == 2 else 1.0
        out = model(x)
        switch.scale = 1.0
        job.learn(ce(out, y))


@kind
def optimizer_inside_the_backward(job):
    def update(weight):
        job.see(norm=weight.grad.norm())
        weight.data.sub_(weight.grad)
        weight.grad = None

    model = mlp()
    model[-1].weight.register_post_accumulate_grad_hook(update)
    for _ in job.steps(model):
        x, y = batch()
        job.learn(ce(model(x), y))


@kind
def same_seed_gives_the_same_dropout(job):
    model = nn.Sequential(nn.Dropout(), mlp())
    for step in job.steps():
        x, y = batch()
        torch.manual_seed(step)
        first = model(x)
        if step == 3:
            torch.manual_seed(step)
            job.see(same=torch.allclose(first, model(x)))
        ce(first, y).backward()


@kind
def gradient_belongs_to_the_dropout_that_was_seen(job):
    model = Net(lambda self, x: F.dropout(self.body(x)) * self.gain)
    model.gain = nn.Parameter(torch.ones(()))
    for _ in job.steps():
        out = model(batch()[0])
        loss = out.square().mean()
        loss.backward()
        job.see(ratio=model.gain.grad / loss, again=out.square().mean() / loss)
        model.zero_grad()


@loop
def accuracy_in_inference_mode_and_weight_decay(job, model, x, y, step):
    out = model(x)
    flat = out.flatten(0, 1)
    with torch.inference_mode():
        job.see(right=(flat.argmax(-1) == y.flatten()).sum())
    decay = sum(weight.square().sum() for weight in model.parameters())
    job.learn(F.cross_entropy(flat, y.flatten()) + 1e-3 * decay)


@loop
def loss_in_inference_mode_first(job, model, x, y, step):
    out = model(x)
    with torch.inference_mode():
        job.see(logged=ce(out, y))
    job.learn(ce(out, y))
