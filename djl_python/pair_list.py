from rollserve.worker.djl.api.pair_list import PairList

__all__ = ["PairList"]
