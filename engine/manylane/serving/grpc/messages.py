"""The protocol's messages, as far as the server reads and writes them.

They are made in a pool of their own, so that they cannot clash with those of a client library.
"""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"

# Each field is name=number:type, with * if it repeats. A map is a repeated pair on the wire.
_MESSAGES = {
    "Empty": "",
    "Flag": "value=1:bool",
    "ModelName": "name=1:string version=2:string",
    "ServerMetadata": "name=1:string version=2:string extensions=3:*string",
    "Port": "name=1:string datatype=2:string shape=3:*int64",
    "ModelMetadata": """name=1:string versions=2:*string platform=3:string inputs=4:*Port
        outputs=5:*Port""",
    "Value": "flag=1:bool signed=2:int64 text=3:string real=4:double unsigned=5:uint64",
    "Parameter": "key=1:string value=2:Value",
    "Contents": """BOOL=1:*bool INT=2:*int32 INT64=3:*int64 UINT=4:*uint32 UINT64=5:*uint64
        FP32=6:*float FP64=7:*double BYTES=8:*bytes""",
    "Tensor": """name=1:string datatype=2:string shape=3:*int64 parameters=4:*Parameter
        contents=5:Contents""",
    "WantedOutput": "name=1:string parameters=2:*Parameter",
    "InferRequest": """model_name=1:string model_version=2:string id=3:string
        parameters=4:*Parameter inputs=5:*Tensor outputs=6:*WantedOutput""",
    "InferResponse": "model_name=1:string model_version=2:string id=3:string outputs=5:*Tensor",
    "StreamResponse": "error_message=1:string infer_response=2:bytes",
    "ConfigInput": "name=1:string data_type=2:int32 dims=4:*int64",
    "ConfigOutput": "name=1:string data_type=2:int32 dims=3:*int64",
    "SequenceBatching": "max_sequence_idle_microseconds=1:uint64",
    "Config": """name=1:string platform=2:string max_batch_size=4:int32 input=5:*ConfigInput
        output=6:*ConfigOutput sequence_batching=13:SequenceBatching backend=17:string""",
    "ConfigResponse": "config=1:Config",
    "Duration": "count=1:uint64 ns=2:uint64",
    "Durations": """success=1:Duration fail=2:Duration queue=3:Duration compute_input=4:Duration
        compute_infer=5:Duration compute_output=6:Duration cache_hit=7:Duration
        cache_miss=8:Duration""",
    "Statistics": """name=1:string version=2:string last_inference=3:uint64
        inference_count=4:uint64 execution_count=5:uint64 inference_stats=6:Durations
        batch_stats=7:*Empty""",
    "StatisticsResponse": "model_stats=1:*Statistics",
    "IndexRequest": "repository_name=1:string ready=2:bool",
    "IndexRow": "name=1:string version=2:string state=3:string reason=4:string",
    "IndexResponse": "models=1:*IndexRow",
    "ChangeValue": "flag=1:bool signed=2:int64 text=3:string data=4:bytes",
    "ChangeParameter": "key=1:string value=2:ChangeValue",
    "ChangeRequest": "repository_name=1:string model_name=2:string parameters=3:*ChangeParameter",
}
_CHOICES = ("Value", "ChangeValue")
_TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
DATA_TYPES = {f"TYPE_{name}": number for number, name in enumerate(_TYPES.split())}
RAW_INPUT, RAW_OUTPUT = 7, 6
"""The numbers of the fields of an inference that are read and written without the library."""


def _classes() -> dict[str, Any]:
    file, kinds = descriptor_pb2.FileDescriptorProto(), descriptor_pb2.FieldDescriptorProto
    file.name, file.syntax = "manylane.proto", "proto3"
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if name in _CHOICES:
            message.oneof_decl.add(name="choice")
        for text in fields.split():
            own_name, number, kind = text.replace("=", ":").split(":")
            field = message.field.add(name=own_name, number=int(number))
            field.label = kinds.LABEL_REPEATED if kind[0] == "*" else kinds.LABEL_OPTIONAL
            if (kind := kind.lstrip("*")) in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
            if name in _CHOICES:
                field.oneof_index = 0
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


CLASSES = _classes()
