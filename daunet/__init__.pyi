from .api.convert import convert as convert
from .api.demo import run_demo as run_demo
from .api.evaluate import evaluate as evaluate
from .api.import_scans import import_scans as import_scans
from .api.plan_and_preprocess import plan_and_preprocess as plan_and_preprocess
from .api.predict import predict as predict
from .api.train import train as train
from .errors import DaunetError as DaunetError
