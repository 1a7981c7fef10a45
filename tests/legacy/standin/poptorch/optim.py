"""PopTorch's optimizers: PyTorch's arguments and a few more. Only an executor takes their steps."""

import torch


class _OnDevice:
    extras = ("loss_scaling",)

    def __init__(self, params, **arguments):
        self.variables = set(arguments)  # what was left out is compiled in
        self.loss_scaling = 1.0
        for name in set(self.extras) & set(arguments):
            setattr(self, name, arguments.pop(name))
        super().__init__(params, **arguments)
        self.device_state = {}  # by the parameter's position

    def state_dict(self):
        copied = {
            key: {n: v.clone() for n, v in state.items()}
            for key, state in self.device_state.items()
        }
        return {**super().state_dict(), "ipu_state": copied, "ipu_param": {}}

    def load_state_dict(self, state):
        if "ipu_state" not in state:
            raise RuntimeError("only an IPU optimizer's state can be loaded onto the IPU")
        super().load_state_dict(state)
        self.device_state = state["ipu_state"]

    @torch.no_grad()
    def device_step(self, groups, weights):
        """`groups` holds the settings as the device last received them."""
        settings = [group for group in groups for _ in group["params"]]
        for position, (group, weight) in enumerate(zip(settings, weights)):
            if weight.grad is not None:
                self.update(weight, self.device_state.setdefault(position, {}), group)


class SGD(_OnDevice, torch.optim.SGD):
    extras = ("loss_scaling", "velocity_scaling", "use_combined_accum")

    def update(self, weight, state, group):
        gradient = weight.grad + group["weight_decay"] * weight
        state["velocity"] = group["momentum"] * state.get("velocity", 0) + gradient
        ahead = gradient + group["momentum"] * state["velocity"]
        weight -= group["lr"] * (ahead if group["nesterov"] else state["velocity"])


class AdamW(_OnDevice, torch.optim.AdamW):
    def update(self, weight, state, group):
        (first, second), steps = group["betas"], state.get("steps", torch.tensor(0.0)) + 1
        state["mean"] = first * state.get("mean", 0) + (1 - first) * weight.grad
        state["square"] = second * state.get("square", 0) + (1 - second) * weight.grad**2
        state["steps"] = steps
        root = (state["square"] / (1 - second**steps)).sqrt() + group["eps"]
        weight -= group["lr"] * (
            group["weight_decay"] * weight + state["mean"] / (1 - first**steps) / root
        )


class RMSprop(_OnDevice, torch.optim.RMSprop):
    extras = ("loss_scaling", "use_tf_variant")
    use_tf_variant = False

    def update(self, weight, state, group):
        gradient, tf = weight.grad + group["weight_decay"] * weight, self.use_tf_variant
        square = group["alpha"] * state.get("square", int(tf)) + (1 - group["alpha"]) * gradient**2
        root = (square + group["eps"]).sqrt() if tf else square.sqrt() + group["eps"]
        inside, outside = (group["lr"], 1) if tf else (1, group["lr"])
        velocity = group["momentum"] * state.get("velocity", 0) + inside * gradient / root
        state.update(square=square, velocity=velocity)
        weight -= outside * velocity
