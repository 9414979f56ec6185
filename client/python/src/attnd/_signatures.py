"""The classes that _signatures.pyi describes. They add nothing at run time."""


class _Typed:
    def __class_getitem__(cls, caches: object) -> type:
        return cls


Attends = AioAttends = Cache = AioCache = Client = AioClient = _Typed
