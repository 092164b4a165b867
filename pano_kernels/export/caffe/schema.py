"""The part of Caffe's protobuf schema that we write. Field numbers are those of caffe.proto."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_OPERATIONS = "PROD", "SUM", "MAX"
ELTWISE_PROD = _OPERATIONS.index("PROD")

# Each field is "type name number", and a * before the type repeats it.
_MESSAGES = {
    "Shape": "*int64 dim 1",
    "Blob": "*float data 5, Shape shape 7",
    "Convolution": "uint32 num_output 1, bool bias_term 2, uint32 group 5, uint32 pad_h 9, "
    "uint32 pad_w 10, uint32 kernel_h 11, uint32 kernel_w 12, uint32 stride_h 13, "
    "uint32 stride_w 14, *uint32 dilation 18",
    "Eltwise": "Operation operation 1",
    "Pooling": "uint32 kernel_h 5, uint32 kernel_w 6, uint32 stride_h 7, uint32 stride_w 8, "
    "uint32 pad_h 9, uint32 pad_w 10",
    "Scale": "bool bias_term 4",
    "Layer": "string name 1, string type 2, *string bottom 3, *string top 4, *Blob blobs 7, "
    "Convolution convolution_param 106, Eltwise eltwise_param 110, Pooling pooling_param 121, "
    "Scale scale_param 142",
    "Net": "string name 1, *string input 3, *Shape input_shape 8, *Layer layer 100",
}


def _net_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto")
    operation = file.enum_type.add(name="Operation")
    for number, name in enumerate(_OPERATIONS):
        operation.value.add(name=name, number=number)
    for title, fields in _MESSAGES.items():
        message = file.message_type.add(name=title)
        for kind, name, place in map(str.split, fields.split(",")):
            field = message.field.add(name=name, number=int(place))
            field.label = field.LABEL_REPEATED if kind[0] == "*" else field.LABEL_OPTIONAL
            if (kind := kind.lstrip("*")).islower():
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            else:
                field.type_name = kind
            if name in ("dim", "data"):
                field.options.packed = True
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))


Net = _net_class()
