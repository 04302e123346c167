"""The lines of a finding's script that call a function with a Form."""

from collections.abc import Collection, Iterator

from attncheck._kernel import Declaration, Form

_AS_LIST = "list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]"


def form_passes(
    declared: Declaration, form: Form, given: Collection[str], keeps_results: bool
) -> Iterator[str]:
    """They leave the outputs in `results`. The script has `features`, and the tensors that are `given`."""
    inputs, incoming = ", ".join(form.inputs), ", ".join(form.incoming)
    backward = declared.backward if form.incoming[0] in given else False
    names = [*form.results, *(form.gradients if backward else ())]

    def calling(function: str, tensors: str, keywords: str, results_are_given: bool) -> Iterator[str]:
        yield f"outputs = {function}(*[{tensors}], {keywords})"
        if form.overwrites:
            yield f"outputs = [{tensors}]" + ("" if results_are_given else " if outputs is None else outputs")

    if declared.framework != "jax":
        yield f"dirty_free_memory({inputs})"
    if backward is True and declared.framework == "jax":
        forward = "lambda *tensors: jax.tree.leaves(kernel(*tensors, **features))"
        yield f"outputs, pullback = jax.vjp({forward}, {inputs})"
        yield f"results = [*outputs, *pullback([{incoming}])]"
    else:
        if declared.framework == "torch":
            yield f"torch.set_grad_enabled({backward is True})"
        if backward is True and form.overwrites:
            yield f"leaves = [tensor.clone().requires_grad_() for tensor in [{inputs}]]"
            yield f"{inputs}, = (tensor.detach().copy_(leaf) for tensor, leaf in zip([{inputs}], leaves))"
        elif backward is True:
            yield f"{inputs}, = leaves = [tensor.detach().requires_grad_() for tensor in [{inputs}]]"
        yield from calling("kernel", inputs, "**features", form.results_are_inputs)
        yield f"results = {_AS_LIST}"
        if backward is True:
            yield f"results += torch.autograd.grad(results, leaves, [{incoming}], materialize_grads=True)"
    if callable(backward):
        keywords = ", ".join(f'{name}=features["{name}"]' for name in declared.backward_parameters)
        yield from calling("backward", incoming, keywords, False)
        yield f"results += {_AS_LIST}"
    if keeps_results and form.overwrites:
        yield "results = [result * 1 for result in results]"
        for name in [*form.inputs, *(form.incoming if backward else ())]:
            tensor = name + ".detach()" * (declared.framework == "torch")
            yield f'{tensor}[...] = saved["{name}"]  # it may be written'
    elif keeps_results:
        yield "returned += [(result, on_host(result)) for result in results]"
    yield f"results = dict(zip({names}, results))"
