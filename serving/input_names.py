"""Names an export's inputs after their columns, which TensorFlow would mangle or reject while tracing."""

import keyword
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from fmzoo.serving.tensorflow_compat import sanitize_argument_name


class InputNames:
    """The input names of one signature, which is traced with placeholder names that `restore_names` then replaces.

    Attributes:
        placeholder_names: For each of `columns`, the name to trace it with.
    """

    def __init__(self, columns: Iterable[str]) -> None:
        sanitized_names = {column: sanitize_argument_name(column) for column in columns}
        name_counts = Counter(sanitized_names.values())

        def is_valid_parameter(name: str) -> bool:
            return name_counts[name] == 1 and name.isidentifier() and not keyword.iskeyword(name) and name != "self"

        # `tf.saved_model.load` makes a Python parameter of each input, and fails if a name is not valid for one.
        self._python_names = {
            column: column if is_valid_parameter(name) else f"unnamed_input_{index}"
            for index, (column, name) in enumerate(sanitized_names.items())
        }
        # It passes the arguments in sorted order, so the placeholder names must sort in the same order.
        sorted_columns = sorted(sanitized_names, key=lambda column: sanitize_argument_name(self._python_names[column]))
        self.placeholder_names = {column: f"input_{index:04}" for index, column in enumerate(sorted_columns)}

    def restore_names(self, meta_graph: Any, signature_name: str) -> None:
        """Replaces the signature's placeholder names in `meta_graph`, a `MetaGraphDef`.

        The `SignatureDef`, which TF Serving reads, gets the columns' names. The object graph, which
        `tf.saved_model.load` reads, gets those that are valid in Python, and `unnamed_input_N` for the others.
        """
        column_names = {placeholder: column for column, placeholder in self.placeholder_names.items()}
        _rename_keys(meta_graph.signature_def[signature_name].inputs, column_names)

        python_names = {placeholder: self._python_names[column] for placeholder, column in column_names.items()}
        object_graph = meta_graph.object_graph_def
        node = object_graph.nodes[0]
        for name in ("signatures", signature_name):
            [node] = (object_graph.nodes[child.node_id] for child in node.children if child.local_name == name)
        function = node.bare_concrete_function
        function.argument_keywords[:] = [python_names[key] for key in function.argument_keywords]
        function.ClearField("function_spec")
        concrete_function = object_graph.concrete_functions[function.concrete_function_name]
        keyword_specs = concrete_function.canonicalized_input_signature.tuple_value.values[1].dict_value.fields
        _rename_keys(keyword_specs, python_names)
        for name, spec in keyword_specs.items():
            spec.tensor_spec_value.name = name


def _rename_keys(message_map: Any, new_keys: Mapping[str, str]) -> None:
    """Renames, in place, every key of a protobuf map whose values are messages."""
    serialized_messages = {new_keys[key]: message.SerializeToString() for key, message in message_map.items()}
    message_map.clear()
    for key, content in serialized_messages.items():
        message_map[key].ParseFromString(content)
