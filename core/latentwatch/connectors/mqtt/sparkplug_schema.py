"""The fields of a Sparkplug B payload that the connector uses, by their numbers in the standard.

Protobuf skips the others. Text is declared as bytes, so that bad UTF-8 spoils only its own field.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_MESSAGES = {
    "Payload": {"timestamp": (1, "uint64"), "metrics": (2, "Metric[]"), "seq": (3, "uint64")},
    "Metric": {
        "name": (1, "bytes"),
        "alias": (2, "uint64"),
        "timestamp": (3, "uint64"),
        "datatype": (4, "uint32"),
        "is_historical": (5, "bool"),
        "is_null": (7, "bool"),
        "properties": (9, "PropertySet"),
        "int_value": (10, "uint32"),
        "long_value": (11, "uint64"),
        "float_value": (12, "float"),
        "double_value": (13, "double"),
        "boolean_value": (14, "bool"),
        "string_value": (15, "bytes"),
        "template_value": (18, "Template"),
    },
    "PropertySet": {"keys": (1, "bytes[]"), "values": (2, "PropertyValue[]")},
    "PropertyValue": {"int_value": (3, "uint32")},
    "Template": {"metrics": (2, "Metric[]"), "is_definition": (5, "bool")},
}


def _payload_class() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="sparkplug_b.proto", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared) in fields.items():
            kind = declared.removesuffix("[]")
            label = field.LABEL_OPTIONAL if kind == declared else field.LABEL_REPEATED
            added = message.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Payload"))


Payload = _payload_class()
