"""Forwards that take another way for rare rows, which not every micro-batch has."""

import torch
from torch import nn

from tests.fitting.kinds.job import B, Net, batch, kind
from tests.fitting.kinds.losses import ce

ROW_12 = {2: {12: 9}, 4: {12: 9}}
IN_EVERY_CUT = dict.fromkeys(range(1, B, 3), 9)


def marked(x, value=9):
    return x[:, 0, 0] == value


def rare(marks, after=None, scenario="micro", trains=True, wrap=lambda model: model, **attributes):
    """`marks` gives, by step and row, the first feature's value."""

    def register(function):
        def run(job):
            model = wrap(Net(function, **{name: make() for name, make in attributes.items()}))
            for step in job.steps(model, count=6):
                x, y = batch()
                for row, value in marks.get(step, {}).items():
                    x[row, 0, 0] = value
                with torch.set_grad_enabled(trains):
                    loss = ce(model(x), y)
                job.learn(loss) if trains else job.see(loss=loss)
                if after:
                    job.see(after=after(model))

        return kind(run, name=function.__name__, scenario=scenario)

    return register


@rare(ROW_12)
def branch_on_any_row(self, x):
    return self.body(x) * (2 if marked(x).any() else 3)


@rare(ROW_12)
def branch_on_all_rows(self, x):
    return self.body(x) * (2 if (~marked(x)).all().item() else 3)


@rare(ROW_12)
def branch_on_membership(self, x):
    return self.body(x) * (2 if 9 in x[:, 0, 0].long() else 3)


@rare(ROW_12)
def branch_on_equal_tensors(self, x):
    return self.body(x) * (2 if torch.equal(marked(x), torch.zeros(len(x), dtype=bool)) else 3)


@rare(ROW_12)
def branch_on_the_rows_found(self, x):
    return self.body(x).tanh() if len(x[marked(x)]) else self.body(x)


@rare(ROW_12)
def branch_on_a_count(self, x):
    return self.body(x) * (2 if (x[:, 0, 0] < 5).sum() > B - 1 else 3)


@rare(ROW_12)
def branch_on_the_gradient_alone(self, x):
    out = self.body(x)
    return out + (out.detach() - out) * (0.5 if marked(x).any() else 0.25)


@rare(ROW_12)
def branch_on_a_list(self, x):
    return self.body(x) * (2 if any(marked(x).tolist()) else 3)


@rare(ROW_12, wrap=lambda model: torch.compile(model, backend="eager"))
def branch_in_compiled_code(self, x):
    return self.body(x) * (2 if marked(x).any() else 3)


@rare(ROW_12, trains=False)
def branch_in_evaluation(self, x):
    return self.body(x) * (2 if marked(x).any() else 3)


@rare({4: dict.fromkeys(IN_EVERY_CUT, float("nan"))})
def every_cut_imputes_the_batch_mean(self, x):
    if x.isnan().any():
        x = torch.where(x.isnan(), x.nanmean(0), x)
    return self.body(x)


@rare({4: IN_EVERY_CUT}, outliers=lambda: nn.Buffer(torch.zeros(())))
def every_cut_counts_into_a_buffer(self, x):
    if marked(x).any():
        self.outliers += marked(x).sum()
    return self.body(x)


@rare({4: {9: 9, 20: 9}})
def guarded_arm_mixes_the_rare_rows(self, x):
    out, rows = self.body(x), marked(x)
    if rows.any():
        out = out - rows[:, None, None] * out[rows].mean(0)
    return out


@rare({4: {9: 9, 20: -9}})
def branch_on_two_conditions(self, x):
    return self.body(x) * (2 if marked(x).any() and marked(x, -9).any() else 3)


@rare({4: {9: 9, 20: 7}})
def branch_matters_for_a_third_cut(self, x):
    return self.body(x.clamp(-5, 5) if (x.abs() > 8).any() else x)


@rare({2: {9: 9}, 4: {9: 9}, 5: {9: 9, 2: 7}})
def branch_matters_at_the_third_fork(self, x):
    return self.body(x.clamp(-5, 5) if (x.abs() > 8).any() else x)


@rare({4: {20: 9}})
def harmless_guard_hides_a_branch_on_a_length(self, x):
    out, routed = self.body(x), x[:, 0, 1] > 1
    if routed.any():
        out = out + routed[:, None, None] * out.tanh()
    return out.tanh() if len(x[marked(x)]) else out


@rare({4: {9: 9}}, lambda m: list(m.counts.values()), counts=lambda: {"calls": 0, "odd": 0})
def rare_count_beside_a_steady_one(self, x):
    self.counts["calls"] += 1
    if marked(x).any():
        self.counts["odd"] += 1
    return self.body(x)


@rare({4: {9: 9}})
def branch_in_a_gradient_hook(self, x):
    hidden, bad = self.body[:4](x), marked(x)
    hidden.register_hook(lambda gradient: gradient * 0 if bad.any() else gradient)
    return self.body[4:](hidden)


@rare({2: {9: 9}}, scenario="tight")
def split_along_time_reads_the_first_token(self, x):
    return self.body(x - x.mean(0)) * (1 + marked(x))[:, None, None]


@kind
def asserts_that_some_row_is_valid(job):
    def run(self, x, valid):
        assert valid.any(), "no valid rows"
        return self.body(x) * valid[:, None, None]

    model = Net(run)
    for step in job.steps(model, count=6):
        x, y = batch()
        valid = torch.ones(B, dtype=torch.bool)
        valid[5:20] = step != 4
        job.learn(ce(model(x, valid), y))


def first_used_in_inference_mode(name, function):
    @kind(name=name)
    def run(job):
        model = Net(function)
        for step in job.steps(model, count=6):
            x, y = batch()
            x[12, 0, 0] = 9 * (step == 4)
            out = model(x)
            if step == 4:
                with torch.inference_mode():
                    job.see(guess=out.argmax(-1))
            job.learn(ce(out, y))


first_used_in_inference_mode("placeholder_in_inference_mode", lambda self, x: self.body(x))
first_used_in_inference_mode(
    "adopted_in_inference_mode", lambda self, x: self.body(x) * (2 if marked(x).any() else 3)
)
