"""Checking a rule on load: every name is bound, and every operator, attribute and helper gets what it takes."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from trtc.errors import suggest
from trtc.ir.schema import Schema, standard_ops
from trtc.pat import syntax as s, types as t
from trtc.pat.declared import find_schema
from trtc.pat.helpers import Helper
from trtc.pat.syntax import PatError
from trtc.pat.types import ANY, DTYPE, NUMBER, TENSOR, TRUTH, Type, fits, list_of

_MAX_RUNS = 2
_COMPARISONS = ("<", "<=", ">", ">=")


def _own_copy(names: Mapping[str, Type]) -> dict[str, Type]:
    return dict(names)


@attrs.define
class Checker:
    """`operators` and `names` start with what the rule's `for` clause binds in the copy that is being checked."""

    helpers: Mapping[str, Helper]
    declared: Mapping[str, s.Node]
    operators: Mapping[str, str] = attrs.field(factory=dict)
    names: dict[str, Type] = attrs.field(factory=dict, converter=_own_copy)
    roots: set[str] = attrs.field(factory=set)  # what the rewrite replaces, and so cannot read

    def rule(self, rule: s.Rule) -> None:
        for top in s.tops(rule.pattern):
            if not isinstance(top, s.Node):
                raise PatError(top.span, "a pattern starts with an operator, as in Add(x, y)")
        scope = attrs.evolve(self, roots=set(_own_names(rule.pattern)))
        scope.pattern(rule.pattern)
        scope.steps(rule.steps)
        for root in s.roots_of(rule.pattern):
            if (schema := scope.schema(root.op)) and len(rule.results) >= schema.output_count.stop:
                raise PatError(rule.results[-1].span, f"{root.op.name} has fewer results than this")
        for result in rule.results:
            scope.operand(result)
        for example in rule.examples:
            attrs.evolve(self).example(example)

    def named_pattern(self, named: s.NamedPattern) -> list[Type]:
        """The types of its parameters."""
        inner = Checker(self.helpers, self.declared)
        inner.pattern(named.pattern)
        if unbound := [each for each in named.parameters if each.name not in inner.names]:
            raise PatError(unbound[0].span, f'the pattern does not bind "{unbound[0].name}"')
        return [inner.names[each.name] for each in named.parameters]

    def definition(self, definition: s.Definition, arguments: Iterable[Type]) -> Type:
        """The type of its result, for arguments of these types."""
        inner = Checker(self.helpers, self.declared)
        for parameter, kind in zip(definition.parameters, arguments):
            inner._bind_new(parameter, ANY if kind == t.NONE else kind)
        inner.steps(definition.steps)
        return inner.expression(definition.result)

    # Patterns

    def pattern(self, pattern: s.Operand | s.Run | s.Optional) -> None:
        match pattern:
            case s.Variable(span, name, type_):
                self._bind(span, name, TENSOR)
                if type_:
                    self._tensor_type(type_)
            case s.Optional(_, variable, default):
                self.pattern(variable)
                if default:
                    self.operand(default)
            case s.Run(span, name):
                self._bind(span, name, list_of(TENSOR))
            case s.Number(_, value, is_exact):
                self.operand(value) if is_exact else self.expect(value, NUMBER)
            case s.Alias(span, name, inner):
                self._bind(span, name, TENSOR)
                self.pattern(inner)
            case s.Once(_, inner):
                self.pattern(inner)
            case s.Node():
                self._node(pattern)
            case s.Either(_, choices):
                for each in choices:
                    self.pattern(each)
            case s.Use(span, named, arguments):
                _check_count(span, named.parameters, arguments)
                for argument, kind in zip(arguments, self.named_pattern(named)):
                    if isinstance(argument, s.Variable) and argument.type is None:
                        self._bind(argument.span, argument.name, kind)
                    elif kind == TENSOR:
                        self.pattern(argument)
                    else:
                        raise PatError(argument.span, f"this is {kind}, so it can only be given a name")

    def _node(self, node: s.Node) -> None:
        schema = self.schema(node.op)
        if node.commutes and (
            len(node.operands) != 2 or any(isinstance(x, (s.Run, s.Optional)) for x in node.operands)
        ):
            raise PatError(node.span, "braces match two operands in either order")
        self._check_arity(node.op, schema, node.operands)
        _check_runs(node.operands)
        if schema and max(node.result + 1, len(node.result_names)) >= schema.output_count.stop:
            raise PatError(node.span, f"{node.op.name} has fewer results than this")
        for result in node.result_names:
            self._bind(result.span, result.name, TENSOR)
        for operand in node.operands:
            self.pattern(operand)
        for name, value in node.attributes:
            wanted = self._attribute_type(node.op, schema, name)
            if isinstance(value, s.Name) and value.name not in t.BUILTINS:
                self._bind(value.span, value.name, wanted)
            else:
                self._attribute_value(value, wanted)
        if node.other_attributes:
            self._bind(node.other_attributes.span, node.other_attributes.name, t.ATTRIBUTES)

    def _tensor_type(self, type_: s.TensorType) -> None:
        for each in type_.dtypes:
            if each.name in t.FAMILIES or t.BUILTINS.get(each.name, (None,))[0] == DTYPE:
                continue
            if len(type_.dtypes) > 1 or not (each.name[0].isupper() or each.name == "_" or each.name in self.names):
                known = [*t.FAMILIES, *(name for name, (kind, _) in t.BUILTINS.items() if kind == DTYPE)]
                raise PatError(
                    each.span, f'unknown dtype "{each.name}" (a variable has a capital)' + suggest(each.name, known)
                )
            self._bind(each.span, each.name, DTYPE)
        _check_runs(type_.dims or ())
        for dim in type_.dims or ():
            if not isinstance(dim, s.Constant):
                self._bind(dim.span, dim.name, list_of(NUMBER) if isinstance(dim, s.Run) else NUMBER)

    def _bind(self, span: s.Span, name: str, kind: Type) -> None:
        if name in t.BUILTINS:
            raise PatError(span, f'"{name}" is a built-in name')
        if name != "_" and not fits(self.names.setdefault(name, kind), kind):
            raise PatError(span, f'"{name}" is {self.names[name]} elsewhere, and {kind} here')

    def _bind_new(self, name: s.Name, kind: Type) -> None:
        if name.name in self.names:
            raise PatError(name.span, f'"{name.name}" is already bound')
        self._bind(name.span, name.name, kind)

    # Clauses

    def steps(self, steps: Iterable[s.When | s.Let]) -> None:
        for step in steps:
            if isinstance(step, s.When):
                self.expect(step.condition, TRUTH)
            else:
                self.let(step)

    def let(self, step: s.Let) -> None:
        kind = self.expression(step.value)
        if len(step.names) > 1 and not self._is_op(step.value):
            self.expect(step.value, list_of(ANY))
            kind = kind.element or ANY
        elif isinstance(step.value, s.Call) and self._is_op(step.value):
            schema = self.schema(step.value.callee)
            if schema and len(step.names) not in schema.output_count:
                raise PatError(step.span, f"{step.value.callee.name} does not give {len(step.names)} results")
        for name in step.names:
            self._bind_new(name, kind)

    def each(self, each: s.Each) -> None:
        element = self.expect(each.items, list_of(ANY)).element or ANY
        for name in each.names:
            self.names.pop(name.name, None)
            self._bind(name.span, name.name, element if len(each.names) == 1 else ANY)

    def example(self, example: s.Example) -> None:
        if example.each:
            self.each(example.each)
        for declared in example.inputs:
            self.expect(declared.dtype, DTYPE)
            for number in (*declared.dims, *(declared.limits or ())):
                is_new = isinstance(number, s.Name) and number.name not in {*self.names, *t.BUILTINS}
                if isinstance(number, s.Name) and is_new and number in declared.dims and not declared.is_constant:
                    self._bind(number.span, number.name, NUMBER)
                self.expect(number, NUMBER)
            self._bind_new(s.Name(declared.span, declared.name), TENSOR)
        for output in (*example.outputs, *example.expected):
            self.expect(output, TENSOR)

    # Expressions

    def expect(self, expression: s.Expression, wanted: Type) -> Type:
        found = self.expression(expression)
        if not fits(found, wanted):
            hint = "; use value(), values() or an operator" if found == TENSOR and wanted != TRUTH else ""
            raise PatError(expression.span, f"expected {wanted}, and this is {found}{hint}")
        return found

    def operand(self, expression: s.Expression | s.Spread) -> None:
        if isinstance(expression, s.Spread):
            self.expect(expression.items, list_of(ANY))
            return
        if isinstance(expression, s.Name) and expression.name in self.roots:
            raise PatError(
                expression.span, f'"{expression.name}" is what the rule replaces, so only helpers can look at it'
            )
        if not t.is_operand(found := self.expression(expression)):
            hint = "; spread it with `*`" if found == list_of(TENSOR) else ""
            raise PatError(expression.span, f"expected a tensor, and this is {found}{hint}")

    def expression(self, expression: s.Expression) -> Type:
        match expression:
            case s.Constant(_, value):
                return t.TEXT if isinstance(value, str) else NUMBER
            case s.Name(span, name):
                if name in self.names or name in t.BUILTINS:
                    return self.names.get(name) or t.BUILTINS[name][0]
                raise PatError(span, f'unknown name "{name}"' + suggest(name, self.names))
            case s.List(_, items):
                kinds = {self._item(item) for item in items}
                return list_of(kinds.pop() if len(kinds) == 1 else ANY)
            case s.Comprehension(_, item, each, condition):
                (inner := attrs.evolve(self)).each(each)
                if condition:
                    inner.expect(condition, TRUTH)
                return list_of(inner._item(item))
            case s.Subgraph(_, inputs, outputs):
                inner = attrs.evolve(self)
                for input_, dtype in inputs:
                    inner._bind_new(input_, TENSOR)
                    if dtype:
                        self.expect(dtype, DTYPE)
                for output in outputs:
                    inner.operand(output)
                return t.SUBGRAPH
            case s.Call(span, _, arguments, keywords, others, definition) if definition:
                if keywords or others or any(isinstance(each, s.Spread) for each in arguments):
                    raise PatError(span, "a definition takes its arguments by position, and with no `*`")
                _check_count(span, definition.parameters, arguments)
                return self.definition(definition, [self._item(each) for each in arguments])
            case s.Call():
                return self._op_call(expression) if self._is_op(expression) else self._helper_call(expression)
            case s.Operation(_, symbol, operands):
                return self._operation(symbol, operands)

    def _item(self, item: s.Expression | s.Spread) -> Type:
        return (
            self.expect(item.items, list_of(ANY)).element or ANY
            if isinstance(item, s.Spread)
            else self.expression(item)
        )

    def _operation(self, symbol: str, operands: Sequence[s.Expression]) -> Type:
        first, *others = operands
        if symbol == "if":
            self.expect(first, TRUTH)
            then, other = map(self.expression, others)
            return then if then == other else ANY
        if symbol in ("==", "!="):
            left, right = map(self.expression, operands)
            if t.NONE not in (left, right):
                self.expect(others[0], t.TEXT if left == t.OPERATOR else left)
            return TRUTH
        if symbol == "in":
            item = self.expression(first)
            self.expect(others[0], list_of(t.TEXT if item == t.OPERATOR else item))
            return TRUTH
        if symbol in ("[]", "[:]"):
            for bound in others:
                if self.expression(bound) != t.NONE:
                    self.expect(bound, NUMBER)
            if symbol == "[]" and self._is_op(first):
                return self.expression(first)
            items = self.expect(first, list_of(ANY))
            return items if symbol == "[:]" else items.element or ANY
        if symbol in ("+", "*") and ((left := self.expression(first)).element or left == ANY):
            if left != ANY:
                self.expect(others[0], left if symbol == "+" else NUMBER)
            self.expression(others[0])
            return left
        wanted = TRUTH if symbol in ("and", "or", "not") else NUMBER
        for operand in operands:
            self.expect(operand, wanted)
        return TRUTH if symbol in _COMPARISONS else wanted

    def _is_op(self, expression: s.Expression) -> bool:
        return isinstance(expression, s.Call) and is_operator(expression.callee.name)

    def schema(self, op: s.Name) -> Schema | None:
        """None for an operator of another domain that has not been declared."""
        name = self.operators.get(op.name, op.name)
        schema = find_schema(name, self.declared)
        if schema is None and "." not in name:
            hint = suggest(name, standard_ops()) or "; write a custom one with its domain, as in my.domain.Op"
            raise PatError(op.span, f'unknown operator "{name}"{hint}')
        return schema

    def _op_call(self, call: s.Call) -> Type:
        schema = self.schema(call.callee)
        self._check_arity(call.callee, schema, call.arguments)
        for argument in call.arguments:
            self.operand(argument)
        for name, value in call.keywords:
            self._attribute_value(value, self._attribute_type(call.callee, schema, name))
        if call.other_attributes:
            self.expect(call.other_attributes, t.ATTRIBUTES)
        elif schema and (missing := schema.required - {name.name for name, _ in call.keywords}):
            raise PatError(call.callee.span, f"{call.callee.name} needs the attribute {min(missing)}")
        return TENSOR

    def _check_arity(self, op: s.Name, schema: Schema | None, operands: Sequence[object]) -> None:
        fixed = sum(not isinstance(each, (s.Run, s.Spread)) for each in operands)
        if schema and fixed not in schema.input_count and (fixed == len(operands) or fixed >= schema.input_count.stop):
            names = ", ".join(each.name + "?" * each.optional for each in schema.inputs)
            raise PatError(op.span, f"{op.name} takes the operands ({names}), and here it has {fixed}")

    def _attribute_type(self, op: s.Name, schema: Schema | None, name: s.Name) -> Type:
        if schema is None:
            return ANY
        if name.name not in schema.attribute_types:
            is_operand = any(each.name == name.name for each in schema.inputs)
            hint = (
                "; it is an operand in rules, whatever the opset"
                if is_operand
                else suggest(name.name, schema.attribute_types)
            )
            raise PatError(name.span, f'{op.name} has no attribute "{name.name}"{hint}')
        return (
            DTYPE if name.name in t.DTYPE_ATTRIBUTES else t.ATTRIBUTE_TYPES.get(schema.attribute_types[name.name], ANY)
        )

    def _attribute_value(self, value: s.Expression, wanted: Type) -> None:
        found = self.expression(value)
        if found != t.NONE and (found, wanted) != (TRUTH, NUMBER):
            self.expect(value, wanted)

    def _helper_call(self, call: s.Call) -> Type:
        name = call.callee.name
        if name not in self.helpers:
            raise PatError(
                call.callee.span, f'unknown helper "{name}"' + suggest(name, [*self.helpers, *standard_ops()])
            )
        if call.keywords or call.other_attributes:
            raise PatError(call.span, "a helper takes its arguments by position")
        parameters, result = self.helpers[name].signature()
        is_variadic = any(each.kind == inspect.Parameter.VAR_POSITIONAL for each, _ in parameters)
        required = sum(each.default is each.empty for each, _ in parameters)
        spreads = any(isinstance(each, s.Spread) for each in call.arguments)
        if (len(call.arguments) < required and not spreads) or (
            len(call.arguments) > len(parameters) and not is_variadic
        ):
            raise PatError(call.span, f"{name} takes ({', '.join(each.name for each, _ in parameters)})")
        for position, argument in enumerate(call.arguments):
            if isinstance(argument, s.Spread) or spreads:
                self._item(argument)
            elif not (isinstance(argument, s.Name) and argument.name == "none"):
                self.expect(argument, parameters[min(position, len(parameters) - 1)][1])
        return result


def _own_names(pattern: s.Syntax) -> Iterator[str]:
    match pattern:
        case s.Alias(_, name, inner):
            yield from (name, *_own_names(inner))
        case s.Once(_, inner):
            yield from _own_names(inner)
        case s.Either(_, (first, second)):
            yield from (*_own_names(first), *_own_names(second))
        case s.Node(result_names=names):
            yield from (each.name for each in names)


def _check_count(span: s.Span, parameters: Sequence[s.Name], arguments: Sequence[object]) -> None:
    if len(arguments) != len(parameters):
        raise PatError(span, f"it takes ({', '.join(each.name for each in parameters)})")


def _check_runs(items: Sequence[s.Syntax]) -> None:
    """Each further run would multiply the ways in which a long list can match."""
    if extra := [item for item in items if isinstance(item, s.Run)][_MAX_RUNS:]:
        raise PatError(extra[0].span, f"a list can have at most {_MAX_RUNS} runs")


def is_operator(name: str) -> bool:
    return name[0].isupper() or "." in name
