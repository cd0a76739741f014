"""Which texts are masked. `@@` stands for the secret, and all secrets here are made up."""

import random
import shlex
import string

import pytest

from recorder.format.masking import credentials_in, masked

NAMED = """
python train.py --token @@ --epochs 3
python train.py --hf_token=@@ --epochs 3
python train.py --api-key @@
python train.py --wandb-key @@
python train.py --db.password @@
python train.py db.password=@@ trainer.max_steps=5
python train.py +logger.wandb.api_key=@@ ++model.authToken=@@
env HF_TOKEN=@@ PGPASSWORD=@@ AWS_SECRET_ACCESS_KEY=@@ python train.py
python train.py --config '{"password": "@@", "lr": 3}'
python train.py '--password=two @@ words' --lr 3
python train.py --password 'two @@ words' --lr 3
CalledProcessError: Command '['upload', '--token', '@@']' returned non-zero exit status 1.
ConnectionError: cannot reach postgres://bob:@@@db.example:5432/runs
ConnectionError: redis://:@@@localhost
HTTPError: 401 for url: https://api.example/v1?user=bob&access_token=@@&page=2
OperationalError: host=db user=bob password=@@ dbname=runs
ValueError: login failed, user=bob, password=@@
ValueError: wrong password: @@
ValueError: wrong password = @@
ValueError: bad Settings(user='bob', password='@@')
ValueError: {"client_secret": "@@"}
ValueError: body {\\"password\\": \\"@@\\"}
Authorization: Bearer @@
global pools['mysql://root:@@@db'][*]
global cache['token=@@'][*]
API_KEY = "@@"
    self.api_key: str = '@@'  # from the dashboard
PASSWORD = b"@@"
SECRET = '''@@'''
DB_PASS = "@@
os.environ["WANDB_API_KEY"] = "@@"
os.environ.setdefault("HF_TOKEN", "@@")
token = os.getenv("HF_TOKEN", "@@")
parser.add_argument("--token", type=str, default="@@")
login(token="@@", add_to_git_credential=True)
requests.get(url, auth=("bob", "@@"))
headers = {"Authorization": "Bearer @@", "X-Api-Key": "@@"}
if password == "@@":
# password: @@
""".strip().splitlines()

ORDINARY = """
python train.py --max_tokens 512 --tokenizer gpt2 --pad_token_id 0 --eos_token '</s>' --key reward
python train.py --use_auth_token --lr 3e-4 --token_file /etc/token data.sort_key=length tokens_per_batch=4096
python train.py --run_name ResNet50_lr1e-3_bs32_T4_seed1 --token None --pad-token PAD forward_pass=fused
python train.py --revision 0123456789abcdef0123456789abcdef01234567
/home/a/.cache/hub/models--gpt2/snapshots/0123456789abcdef0123456789abcdef01234567/modeling.py
git+https://example.org/a/b.git@0123456789abcdef0123456789abcdef01234567
/tmp/torchinductor_a/cx/cxq3m5hf7w2zvl4kd6ab5yqz2n7rj3t4u6e5o2i7p4s3g6h5f2da.py
tokenizer = AutoTokenizer.from_pretrained("bert-base-uncased")
        key = self.k(x)
        key = "layer1_attention_output_weights"
        query, key, value = self.qkv(x).chunk(3, dim=-1)
    token = tokens[i]
    token = next_token
    token = tokenizer("hello")
    next_token = logits.argmax(-1)
    tokenizer.pad_token = "[PAD]"
    pad_token_id=tokenizer.eos_token_id,
    token=args.hf_token,
model = load(name, token=hf_token, use_auth_token=True)
login(token=os.environ["HF_TOKEN"])
password = getpass.getpass("Password: ")
api_key = os.getenv("API_KEY")
def decode(self, token: int, key: torch.Tensor, password: str | None = None):
    if token == "the" or token == other:
    for token in tokens:
    row = {"token": token, "key": "reward"}
columns = ["token", "label"]
parser.add_argument("--token", "-t", help="your token")
headers = {"Authorization": f"{scheme}"}
url = f"postgres://{user}:{password}@{host}/runs"
sorted(rows, key=lambda row: row.loss)
global cache['tokens'][*].past_key_values
global hf_model_with_a_rather_long_name.sk_learn
Wav2Vec2ForSequenceClassification HunYuanDenseV1ForCausalLM Qwen2_5OmniToken2WavDiTModel
    # Second pass: adjust the choices
    token = token if token else None
CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED2
_ZN2at6native13empty_cudaEN3c108ArrayRefIlEESt8optionalINS1_10ScalarTypeEE
task-specific-head-for-classification sk-learn-compatible-estimator-wrapper
http://localhost:8080/users/bob@example.org ssh://git@example.org/a.git
KeyError: 'token'
3f2a9c1e-77b4-4e0d-9a51-0c6d2e8f1b34
OutOfMemoryError: CUDA out of memory. PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128
""".strip().splitlines()


def made_up(length, letters=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(letters, k=length))


SHAPED = [
    *(
        prefix + made_up(34, string.ascii_letters)
        for prefix in ("hf_", "ghp_", "github_pat_", "glpat-", "AIza")
    ),
    *(prefix + made_up(48) for prefix in ("sk-", "sk-proj-", "sk-ant-api03-", "xoxb-", "wandb_v1_")),
    "AKIA" + made_up(16, string.ascii_uppercase),
    f"eyJ{made_up(17)}.eyJ{made_up(30)}.{made_up(43)}",
    made_up(40, "0123456789abcdef"),
    made_up(40),
    made_up(64),
]


@pytest.mark.parametrize("secret", ["hunter2", "swordfish", "Tr0ub4dor-3", "90210427"])
def test_a_value_with_a_secrets_name_is_masked(secret):
    results = [masked(text.replace("@@", secret)) for text in NAMED]
    assert [text for text in results if secret in text] == []
    assert list(map(masked, results)) == results


def test_what_stands_around_it_is_kept():
    command = shlex.join(["train.py", "--password", "it's a,b)c", "--lr", "3", "db.password=a;b", "n=1"])
    assert masked(command) == "train.py --password '***' --lr 3 'db.password=***' n=1"
    assert masked("see postgres://bob:p@ss/w@db:5432/x") == "see postgres://bob:***@db:5432/x"
    assert masked('connect(password="a\\"b", port=5)') == 'connect(password="***", port=5)'


@pytest.mark.parametrize("place", ["@@", "global cache['@@'][*]", "login('@@')  # mine", "run.py -k @@ -n 1"])
def test_a_string_shaped_like_a_token_is_masked_anywhere(place):
    results = [masked(place.replace("@@", token)) for token in SHAPED]
    assert [text for text in results if len(text) > len(place) + 5] == []
    assert len(set(results)) == len(results) and list(map(masked, results)) == results


def test_a_private_key_is_masked():
    text = f"bad key -----BEGIN RSA PRIVATE KEY-----\nabc\n{made_up(9)}==\n-----END RSA PRIVATE KEY-----"
    assert masked(text) == "bad key -----BEGIN RSA PRIVATE KEY-----***-----END RSA PRIVATE KEY-----"


def test_ordinary_arguments_keys_and_lines_stay():
    assert [masked(text) for text in ORDINARY if masked(text) != text] == []


def test_values_to_mask_everywhere_are_those_that_are_no_words():
    arguments = [
        "train.py",
        "--token",
        "hunter2",
        "--password=optimizer",
        "--seed",
        "abc123",
        "a.secret=xyz789x1",
    ]
    environment = {"PWD": "/a1/b2/c3", "MY_API_KEY": "k3y-value", "TOKENIZERS_PARALLELISM": "false1"}
    assert credentials_in(arguments, environment.items()) == ["k3y-value", "xyz789x1", "hunter2"]


@pytest.mark.parametrize(
    "piece",
    [
        "a",
        "aB3",
        "key=",
        "token ",
        "token='",
        "token=a(",
        "token: ",
        "://a:",
        "sk-",
        "eyJ",
        "'--token', ",
        " ",
    ],
)
def test_the_longest_text_is_masked_in_one_pass(piece):
    """A pattern that started again at each character would take hours here."""
    assert masked(piece * (200_000 // len(piece)) + " @ token=hunter2").count("hunter2") == 0
