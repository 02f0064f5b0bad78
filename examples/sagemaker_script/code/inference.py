"""SageMaker hooks. Serve them with `rollserve serve examples/sagemaker_script`, and send {"inputs": "..."}."""

from transformers import pipeline


def model_fn(model_dir):
    return pipeline("text-classification", model_dir)


def predict_fn(data, model, context):
    (result,) = model(data["inputs"])
    context.set_response_header(0, "X-Amzn-SageMaker-Custom-Attributes", f"label={result['label']}")
    return {"is_positive": result["label"] == "POSITIVE"}
