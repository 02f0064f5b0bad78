from rollserve.worker.djl.wrapped import XGBoostHandler, xgboost_handle as handle

__all__ = ["XGBoostHandler", "handle"]
