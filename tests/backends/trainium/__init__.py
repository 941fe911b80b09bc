import os

# Before anything imports torch-xla: compute on the CPU, and look for no cloud metadata service.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", AWS_EC2_METADATA_DISABLED="true")
# As torch-neuronx sets it. Run the tests with 0 too after a change to the model.
os.environ.setdefault("XLA_DISABLE_FUNCTIONALIZATION", "1")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # Compiles much sooner.
