"""Calls a function that takes several tensors and returns several, as its Form says."""

from collections.abc import Mapping, Sequence
from typing import Any

from attncheck._buffer import Buffer
from attncheck._frameworks import Pullback, Tensor
from attncheck._kernel import Form
from attncheck._passes import BadResult, kind_of
from attncheck._session import Call, Session
from attncheck._spelling import dtype_name


class FormSession(Session):
    _pullback: Pullback | None = None

    @property
    def _form(self) -> Form:
        assert self.declared.form is not None
        return self.declared.form

    def _forward(self, call: Call) -> None:
        form = self._form
        if "k" in form.inputs:  # slices of one QKV tensor share its storage
            self._wrap_pool(self._buffer(call, "q"), self._buffer(call, "k"))
        inputs = [self._tensor(call, name) for name in form.inputs]
        features = {name: self._feature(call, name) for name in self.declared.parameters}
        if self._recording is not None:
            self._record(call, form.inputs, features)
        self._dirty(call, list(form.results))

        def run(*tensors: Tensor) -> tuple[Tensor, Tensor | None]:
            results = self._checked(self.kernel.function(*tensors, **features), tensors, call, form.results)
            return results[0], results[1] if len(results) > 1 else None

        def run_in_given_memory(*copies: Tensor) -> tuple[Tensor, Tensor | None]:
            # Autograd lets nothing write to a leaf, so the leaves are copies.
            return run(*(tensor.detach().copy_(copy) for tensor, copy in zip(inputs, copies, strict=True)))

        if self.declared.backward is True and form.gradients[0] in call:
            results, self._pullback = self.framework.differentiate(
                run_in_given_memory if form.overwrites else run,
                [tensor.clone() for tensor in inputs] if form.overwrites else inputs,
                len(form.results) > 1,
            )
        else:
            results = self.framework.call(lambda: run(*inputs))
        self._keep(dict(zip(form.results, results, strict=False)), call)

    def _backward(self, call: Call) -> None:
        form, backward = self._form, self.declared.backward
        incoming = [self._tensor(call, name) for name in form.incoming]
        self._dirty(call, list(form.gradients))
        if callable(backward):
            features = {name: self._feature(call, name) for name in self.declared.backward_parameters}
            returned = self.framework.call(lambda: backward(*incoming, **features))
        else:
            assert self._pullback is not None
            pullback, self._pullback = self._pullback, None
            returned = pullback(incoming[0], incoming[1] if len(incoming) > 1 else None)
            if returned[0] is None:
                raise BadResult(
                    "autograd cannot get from the results to q: give `backward` a function, or omit it"
                )
        gradients = self._checked(returned, incoming, call, form.gradients)
        self._keep(dict(zip(form.gradients, gradients, strict=True)), call)

    def _checked(
        self, returned: Any, given: Sequence[Tensor], call: Call, names: Sequence[str]
    ) -> Sequence[Tensor]:
        if returned is None and self._form.overwrites:
            return given
        results = returned if isinstance(returned, tuple | list) else [returned]
        if returned is None or len(results) != len(names):
            advice = ", or declare in_place=True" if returned is None and not self._form.is_packed else ""
            count = f" of {len(results)}" if results is returned else ""
            raise BadResult(
                f"the kernel returned {kind_of(returned)}{count}: return ({', '.join(names)}){advice}"
            )
        for name, result in zip(names, results, strict=True):
            wanted = self._buffer(call, name)
            if not isinstance(result, self.framework.tensor_type):
                raise BadResult(
                    f"the kernel returned {kind_of(result)} for {name}: return a tensor of the declared"
                    f" framework, {self.declared.framework!r}"
                )
            tensor: Tensor = result
            if tuple(tensor.shape) != wanted.shape:
                raise BadResult(f"{name} has the shape {list(tensor.shape)}: return {list(wanted.shape)}")
            if dtype_name(tensor.dtype) != wanted.dtype:
                raise BadResult(f"{name} has the dtype {tensor.dtype}: convert it to {wanted.dtype}")
        return results

    def _keep(self, results: Mapping[str, Tensor], call: Call) -> None:
        for name, result in results.items():
            if device := self.framework.misplaced(result):
                raise BadResult(f"{name} is on the device {device}: leave it on the device of the inputs")
            if not (self._form.results_are_inputs and name in self._form.results):
                self._store(result, call, name)
            elif not (self._timed or self.framework.same_bits(result, self._tensor(call, name))):
                raise BadResult(
                    f"the kernel is declared in_place, but the {name} that it returned is not what it left in"
                    ' the given tensor: write the result there, or declare in_place="maybe"'
                )
        self._watch(results)

    def _buffer(self, call: Call, name: str) -> Buffer:
        buffer = Buffer(*call[name])
        if self._operands[name].follows_layout and self.declared.layout == "bshd":
            buffer = buffer.tokens_first()
        if self._form.is_packed or (name in ("cos", "sin") and "positions" in call):
            return buffer._replace(shape=buffer.shape[1:], strides=buffer.strides[1:])
        return buffer
