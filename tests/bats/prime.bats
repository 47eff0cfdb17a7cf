#!/usr/bin/env bats
# ckptfs prime and revert.

load helpers

# states CKPT FQN: each state's name and distinct values, as float32.
states() {
	local path
	for path in $(ckptfs ls "$1" "optim/$2/*" | columns path); do
		echo "${path##*/}=$(ckptfs cat "$1" "$path.bin" | distinct -)"
	done | xargs
}

origins() {
	ckptfs ls "$@" | columns origin | sort | uniq -c | xargs
}

@test "ls --missing and --dry-run show what is lacking, and change nothing" {
	equal "$(ckptfs ls --missing "$UNPRIMED/ckpt" | columns path | xargs)" \
		"$(echo optim/{aux_head.bias,aux_head.weight,tok_embeddings.weight}/{exp_avg,exp_avg_sq,step})"
	exits 0 ckptfs prime --dry-run "$UNPRIMED/ckpt"
	says aux_head.bias aux_head.weight tok_embeddings.weight
	equal "$(origins "$UNPRIMED/ckpt")" "9 missing 33 saved"
}

@test "prime fills what is missing, once, and revert drops it" {
	ckptfs prime "$UNPRIMED/ckpt"
	ckptfs prime "$UNPRIMED/ckpt"
	equal "$(origins "$UNPRIMED/ckpt")" "9 primed 33 saved"
	equal "$(states "$UNPRIMED/ckpt" aux_head.weight)" "exp_avg=0 exp_avg_sq=0 step=0"
	equal "$(ckptfs ls "$UNPRIMED/ckpt" 'optim/aux_head.weight/*' | columns dtype shape | xargs)" \
		"float32 [5,6] float32 [5,6] float32 []"
	equal "$(origins --no-overlay "$UNPRIMED/ckpt")" "9 missing 33 saved"
	ckptfs revert "$UNPRIMED/ckpt"
	equal "$(origins "$UNPRIMED/ckpt")" "9 missing 33 saved"
}

@test "GLOBs narrow prime and revert" {
	ckptfs prime "$UNPRIMED/ckpt" 'optim/aux_head*'
	equal "$(origins "$UNPRIMED/ckpt")" "3 missing 6 primed 33 saved"
	ckptfs revert "$UNPRIMED/ckpt" '*aux_head.bias*'
	equal "$(origins "$UNPRIMED/ckpt" '*aux_head.weight/*')" "3 primed"
	equal "$(origins "$UNPRIMED/ckpt" '*aux_head.bias/*')" "3 missing"
}

primes_to() {
	forge "torch_save('a.pt', {'model': {'w': T([2, 3])},
		'optimizer': {'state': {}, 'param_groups': [dict(lr=0.25, maximize=False, foreach=None, params=['w'], ${1% -> *})]}})"
	ckptfs prime a.pt
	equal "$(states a.pt w)" "${1#* -> }"
}

@test "the group's options tell the optimizer and its initial values" {
	for_each primes_to \
		'momentum=0.9, dampening=0, nesterov=False -> momentum_buffer=-0' \
		'betas=(0.9, 0.99), amsgrad=True -> exp_avg=0 exp_avg_sq=0 max_exp_avg_sq=0 step=0' \
		'betas=(0.9, 0.99), eps=1e-8, weight_decay=0 -> exp_avg=0 exp_inf=0 step=0' \
		'betas=(0.9, 0.99), momentum_decay=0.004 -> exp_avg=0 exp_avg_sq=0 mu_product=1 step=0' \
		'lr_decay=0, initial_accumulator_value=0.5 -> step=0 sum=0.5' \
		'rho=0.9, eps=1e-6, weight_decay=0 -> acc_delta=0 square_avg=0 step=0' \
		'alpha=0.99, centered=True, momentum=0.9 -> grad_avg=0 momentum_buffer=0 square_avg=0 step=0' \
		'etas=(0.5, 1.2), step_sizes=(1e-6, 50) -> prev=0 step=0 step_size=0.25' \
		'lambd=1e-4, t0=1e6, alpha=0.75 -> ax=0 eta=0.25 mu=1 step=0' \
		'beta2_decay=-0.8, d=1.0 -> col_var=0 row_var=0 step=0' \
		'ns_steps=5, ns_coefficients=(3.4, -4.7, 2.0), momentum=0.95, nesterov=True -> momentum_buffer=0'
}

# two_groups FIRST SECOND [MORE]: a.pt has parameters a and b without state, in groups with these options.
two_groups() {
	forge "groups = [dict($1, params=['a']), dict($2, params=['b'])]
torch_save('a.pt', dict(model={'a': T([2]), 'b': T([2])}, optimizer={'state': {}, 'param_groups': groups}, ${3-}))"
}

RPROP='etas=(0.5, 1.2), step_sizes=(1e-6, 50)'

@test "each parameter takes the values of its own group" {
	two_groups "lr=1, $RPROP" "lr=2, $RPROP"
	ckptfs prime a.pt
	equal "$(states a.pt a) $(states a.pt b)" "prev=0 step=0 step_size=1 prev=0 step=0 step_size=2"
}

needs_inexact_under_scheduler() {
	two_groups "lr=2, ${1%|*}" "lr=2, ${1%|*}" "${1#*|}"
	refused ckptfs prime a.pt
	says scheduler --inexact
	ckptfs prime --inexact a.pt
	[[ $(states a.pt a) == *=2* ]]
}

@test "a state that starts at the rate is inexact under a scheduler" {
	for_each needs_inexact_under_scheduler "initial_lr=4, $RPROP|" "initial_lr=2, lambd=1e-4, t0=1e6|" \
		"$RPROP|lr_scheduler={'patience': 10}"
}

@test "Adagrad's sum starts at the constructor's value, which groups that disagree do not show" {
	two_groups "lr_decay=0, initial_accumulator_value=1" "lr_decay=0, initial_accumulator_value=2"
	refused ckptfs prime a.pt
	says initial_accumulator_value --inexact
	ckptfs prime --inexact a.pt
	equal "$(states a.pt a) $(states a.pt b)" "step=0 sum=1 step=0 sum=1"
}

@test "what cannot resume exactly takes --inexact" {
	forge '
group = {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "nesterov": False, "params": ["w"]}
torch_save("a.pt", {"model": {"w": T([2])}, "optimizer": {"state": {}, "param_groups": [group]}})'
	refused ckptfs prime a.pt
	says dampen --inexact
	ckptfs prime --inexact a.pt
	equal "$(origins a.pt 'optim/*')" "1 primed"
}

@test "partly saved state is left alone" {
	forge '
state = training({"a": T([2]), "b": T([2]), "c": T([2])}, stepped=["a", "b"])
del state["optim"]["state"]["b"]["exp_avg_sq"]
dcp("ckpt", state)'
	ckptfs prime ckpt
	equal "$(ckptfs ls ckpt | columns origin path | grep ^primed | cut -d/ -f2 | uniq)" c
}

reports_lost() {
	forge "state = training({'a': T([2]), 'b': T([2])}, stepped='ab')
states, group = state['optim']['state'], state['optim']['param_groups'][0]
${1#* }
dcp('ckpt', state)"
	exits 1 ckptfs check ckpt
	says "error.optim/b/${1%% *}.*is lost"
	exits 0 ckptfs info ckpt
	says "optim/b/${1%% *}: is lost"
	exits 0 ckptfs export ckpt export/dcp out
	says "lost.*${1%% *} of"
	exits 0 ckptfs export ckpt export/model.safetensors weights
	never_says lost
}

@test "check, info and exports report partly saved state" {
	for_each reports_lost \
		"exp_avg_sq del states['b']['exp_avg_sq']" \
		"exp_avg states['b'] = {'step': states['b']['step']}" \
		"step del states['b']['step']; state['step'] = 3" \
		"exp_avg_sq for one in states.values(): del one['exp_avg_sq']" \
		"max_exp_avg_sq group['amsgrad'] = True; states['a']['max_exp_avg_sq'] = T([2])" \
		"exp_avg del states['b']['exp_avg'], state['optim']['param_groups']"
}

is_not_damage() {
	forge "state = training({'a': T([2]), 'b': T([2, 2])}, stepped='ab')
states, groups = state['optim']['state'], state['optim']['param_groups']
$1
torch_save('a.pt', state)"
	exits 0 ckptfs check a.pt
}

@test "states that rightly differ between parameters are no damage" {
	for_each is_not_damage \
		"groups[:] = [adamw_group(['a']) | {'amsgrad': True}, adamw_group(['b'])]; states['a']['max_exp_avg_sq'] = T([2])" \
		"states['b'] = {'momentum_buffer': T([2, 2])}" \
		"states['b']['exp_avg'] = {'codes': T([4]), 'scale': T([1])}" \
		"groups[0] = dict(lr=1, betas=(0.9, 0.99), weight_decay=0, foreach=None, params=['a', 'b'])
states.update(a={'exp_avg': T([2])}, b={'exp_avg': T([2, 2])})" \
		"groups[0] = dict(lr=1, beta2_decay=-0.8, d=1, params=['a', 'b'])
states.update(a={'variance': T([2])}, b={'row_var': T([2, 1]), 'col_var': T([1, 2])})"
}

@test "a step alone does not tell the optimizer" {
	forge '
for rank in range(2):
    state = {0: {"step": T([], [3]), "exp_avg": T([4], start=rank), "exp_avg_sq": T([4], start=rank)}}
    for run, group in ("known", adamw_group([0]) | {"decoupled_weight_decay": True}), ("unknown", {"params": [0]}):
        torch_save(f"{run}/model_world_size_2_rank_{rank}.pt", {"w": T([2, 4])})
        torch_save(f"{run}/optim_world_size_2_rank_{rank}.pt", {"state": state, "param_groups": [group]})'
	equal "$(ckptfs info --json known | jq .optimizer) $(ckptfs info --json unknown | jq .optimizer)" '"adamw" null'
	exits 0 ckptfs check known
	equal "$(ckptfs info --json "$FIXTURES/dcp-torchao-adamw8bit/ckpt" | jq -r .optimizer)" 'adam|adamw'
}

@test "without an optimizer, prime guesses neither the optimizer nor the parameters" {
	ckpt=$FIXTURES/dcp-missing-optimizer/ckpt
	refused ckptfs prime --all "$ckpt"
	says --optimizer
	refused ckptfs prime --optimizer adamw "$ckpt"
	says --all
	refused ckptfs prime --optimizer adamz --all "$ckpt"
	says adamz adamw
	refused ckptfs prime --optimizer lbfgs --all "$ckpt"
	says lbfgs
	equal "$(origins "$ckpt")" "13 saved"
}

@test "--optimizer --all makes states and a group for the floating-point tensors" {
	mount_case "$FIXTURES/dcp-missing-optimizer"
	ckptfs prime --optimizer adamw --all "$FIXTURES/dcp-missing-optimizer/ckpt"
	json_has mnt/param_groups.json '.[0] | .betas == [0.9, 0.999] and (.params | length) == 12'
	equal "$(row optim/layers.0.w1.weight/exp_avg dtype shape <mnt/index.tsv)" "bfloat16 [10,6]"
	[[ ! -e mnt/optim/tokens_seen ]]
}

@test "DeepSpeed: masters alone count as no state, and stay as saved" {
	case=$FIXTURES/deepspeed-missing-bf16-optimizer
	ckptfs prime "$case/ckpt"
	mount_case "$case"
	has_values mnt "$case/expected.tsv"
	equal "$(ckptfs ls "$case/ckpt" 'optim/head.bias/*' | columns dtype origin | xargs)" \
		"float32 primed float32 primed float32 saved float32 primed"
}

@test "torch_xla: a primed state is cut like its parameter" {
	case=$FIXTURES/xla-missing-state
	mount_case "$case"
	ckptfs prime "${NAMES[@]}" "$case/ckpt"
	index=$(ckptfs info --json "${NAMES[@]}" mnt/export/dcp | jq -r .index)
	equal "$(sqlite3 "$index" "SELECT offsets, sizes FROM shards WHERE path = 'optim/up.weight/exp_avg' ORDER BY 1")" \
		"$(sqlite3 "$index" "SELECT offsets, sizes FROM shards WHERE path = 'model/up.weight' ORDER BY 1")"
}

@test "a primed constant takes no disk" {
	forge 'sparse_safetensors("big.safetensors", {"w": [2 << 30]})'
	ckptfs prime --optimizer adamw --all big.safetensors
	equal "$(ckptfs ls big.safetensors optim/w/exp_avg | columns bytes origin)" "$((8 << 30)) primed"
	(($(du -sk --apparent-size "$XDG_DATA_HOME" | cut -f1) < 1024))
}

@test "--set checks its options against the optimizer's" {
	local ckpt=$FIXTURES/dcp-missing-optimizer/ckpt
	for slip in betas=0.9 lr=null; do
		refused ckptfs prime --optimizer adamw --all --set "$slip" "$ckpt"
		says "${slip%=*}. must be"
	done
	exits 0 ckptfs prime --optimizer adamw --all --set learning_rate=1 "$ckpt"
	says 'learning_rate.*no such option' 'ties'
}
