"""The baseline that one would write in Python: attnd's Attention RPC, from grpcio and PyTorch.

It takes one packed sequence with as many queries as keys, and no option but `causal`.
"""

import argparse
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import grpc
import torch
from torch.nn.functional import scaled_dot_product_attention

from attnd.v1 import attention_pb2, tensor_pb2

DTYPES = {
    tensor_pb2.DTYPE_FLOAT32: torch.float32,
    tensor_pb2.DTYPE_FLOAT16: torch.float16,
    tensor_pb2.DTYPE_BFLOAT16: torch.bfloat16,
}
SERVED_FIELDS = {"q", "k", "v", "q_lens", "causal"}


class Worker(threading.local):
    """Each thread has a stream, so that one request's copies overlap another's kernel."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def attend(
        self, request: attention_pb2.AttentionRequest, context: grpc.ServicerContext
    ) -> attention_pb2.AttentionReply:
        fields = {field.name for field, _ in request.ListFields()}
        if fields - SERVED_FIELDS or len(request.q_lens) != 1:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "only one sequence, with no mask")
        with torch.inference_mode(), torch.cuda.stream(self._stream):
            q, k, v = (self._upload(tensor) for tensor in (request.q, request.k, request.v))
            out = scaled_dot_product_attention(q, k, v, is_causal=request.causal, enable_gqa=True)
            out = out[0].transpose(0, 1).contiguous()
            if self._stream is not None:
                out = torch.empty_like(out, device="cpu", pin_memory=True).copy_(out)
        data = out.view(torch.uint8).numpy().tobytes()
        return attention_pb2.AttentionReply(
            out=tensor_pb2.Tensor(dtype=request.q.dtype, shape=out.shape, data=data)
        )

    def _upload(self, tensor: tensor_pb2.Tensor) -> torch.Tensor:
        host = torch.frombuffer(tensor.data, dtype=DTYPES[tensor.dtype]).view(*tensor.shape)
        return host.to(self._device, non_blocking=True).transpose(0, 1)[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=8, help="requests served at once")
    flags = parser.parse_args()
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    handler = grpc.unary_unary_rpc_method_handler(
        Worker(flags.device).attend,
        attention_pb2.AttentionRequest.FromString,
        attention_pb2.AttentionReply.SerializeToString,
    )
    server = grpc.server(
        ThreadPoolExecutor(flags.threads),
        [grpc.method_handlers_generic_handler("attnd.v1.Attnd", {"Attention": handler})],
        options=[("grpc.max_receive_message_length", 64 << 20)],
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"listening on 127.0.0.1:{port}", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main()
