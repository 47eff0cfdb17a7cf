#!/usr/bin/env bats
# ckptfs timeline, on runs that walk at random. tests/interop/timeline has real training, and the browser.

load helpers

# walk [ACCIDENT [ARGUMENTS]]: writes ./run with random_walk.py. ACCIDENT is Python that sees `step`, `w` and `rates`.
walk() {
	forge "
from random_walk import walk
def accident(step, w, rates):
    ${1:-pass}
walk('run', accident, ${2-})"
}

# first_row NAME...: those columns of the first finding.
first_row() {
	exits 1 ckptfs timeline run --top 1 || return
	grep -v ^ckptfs: <<<"$output" | columns "$@"
}

@test "a run with a warm-up, a drop of the rate and uneven saves is healthy" {
	walk 'rates[:] = [min(step / 30, 1) * (0.1 if step > 55 else 1)] * 2' 'saves=[2, 4, 10, 20, 30, 50, 60, 70, 71]'
	exits 0 ckptfs timeline run
	says '^path\sstep\smeasure\sscore\srow\srank\svalue\sexpected\sdetail$' 'healthy.* 9 steps, from step-2 to step-71'
	equal "$(ckptfs timeline run --json)" "[]"
}

@test "a scaled row is named with its step, row and rank, once" {
	walk 'if step == 47: w["layers.2.up.weight"][13 * 16 : 14 * 16] = [20 * x for x in w["layers.2.up.weight"][13 * 16 : 14 * 16]]'
	exits 1 ckptfs timeline run
	says 'between step-40 and step-50, in model/layers.2.up.weight'
	equal "$(grep -v ^ckptfs: <<<"$output" | columns path step row rank)" "model/layers.2.up.weight step-50 13 3"
	exits 1 on_terminal timeline run
	says 'history' '▁▁█▁▁'
}

@test "a jump of some thousand times is said without an exponent" {
	walk 'if step == 47: w["layers.2.up.weight"][0] = 2000'
	exits 1 ckptfs timeline run
	says 'moved [0-9]{4,6} times more'
}

@test "a narrow glob does not spread one tensor's accident to its only peer" {
	walk 'if step == 47: w["layers.2.up.weight"][0] = 100'
	for glob in 'model/layers.2.*' 'model/layers.2.*.weight'; do
		exits 1 ckptfs timeline run "$glob"
		equal "$(grep -v ^ckptfs: <<<"$output" | columns path step)" "model/layers.2.up.weight step-50"
	done
}

@test "a shard that is zeroed is named by its rank and by no row" {
	walk 'if step == 60: w["layers.0.up.weight"][64:128] = [0] * 64'
	equal "$(first_row path step rank row)" "model/layers.0.up.weight step-60 1 "
}

@test "the group with a wrong rate is blamed, even if it is the larger one" {
	walk 'if step == 41: rates[0] /= 10'
	exits 1 ckptfs timeline run
	says 'times less.*lr of group 0 went from 1 to 0.1'
	equal "$(grep -c 'weight\sstep-50\smovement' <<<"$output") $(grep -c ^model/ <<<"$output")" "8 8"
}

@test "a jump of all weights together is no schedule" {
	walk 'if step == 51: rates[:] = [10, 10]'
	equal "$(first_row step)" step-60
}

@test "a layer that was always frozen does not hide when a later accident began" {
	walk 'if step == 47: w["layers.2.up.weight"][0] = 100' 'frozen={"layers.1.up.weight": 0}'
	exits 1 ckptfs timeline run
	says 'never moves' 'between step-40 and step-50, in model/layers.2.up.weight'
	rm -r run/step-[5-8]0
	exits 1 ckptfs timeline run
	says 'nothing stands out but weights that never move, such as model/layers.1.up.weight'
}

@test "weights that stop, or never move, are named" {
	walk 'pass' 'frozen={"layers.1.up.weight": 40, "layers.3.norm.bias": 0}, constants=["scale", "rope.inv_freq"]'
	exits 1 ckptfs timeline run
	equal "$(grep -v ^ckptfs: <<<"$output" | columns path step measure score)" "model/layers.1.up.weight step-50 still 25.0
model/layers.3.norm.bias step-20 still 10.0
model/scale step-20 still 0.0"
	exits 0 ckptfs timeline run model/scale 'model/layers.0.*'
	says healthy '^model/scale.*buffer'
}

@test "the first NaN comes first, and those that follow are left out" {
	walk 'if step in (35, 55): w[f"layers.{step // 20}.up.weight"][5 * 16 + 2] = nan'
	exits 1 ckptfs timeline run
	equal "$(grep -v ^ckptfs: <<<"$output" | columns path step measure row rank)" "model/layers.1.up.weight step-40 nonfinite 5 1"
}

@test "a state that leaps is named" {
	walk 'pass' 'spoil=(50, "layers.2.down.weight", 1e6)'
	equal "$(first_row path step measure rank)" "optim/layers.2.down.weight/exp_avg_sq step-50 rms 0"
}

@test "--all gives each figure as it is defined" {
	forge '
for step, w in ((1, [3, 4, 0, 0]), (2, [3, 4, 6, -8])):
    state = training({"w": T([2, 2], w, ways=2)}, ["w"], betas=(0.5, 0.75), eps=1.0)
    state["optim"]["state"]["w"] = {"step": T([], [1]), "exp_avg": T([2, 2], [6] * 4), "exp_avg_sq": T([2, 2], [4] * 4)}
    dcp(f"run/step-{step}", state)'
	ckptfs timeline run --all --json >rows.json
	json_has rows.json 'length == 8 and .[0].movement == null'
	json_has rows.json '.[1] | [.path, .step, .rms, .max_abs, .movement, .row_movement] == ["model/w", "step-2", 5.59017, 8, 2, 2.828427]'
	json_has rows.json '.[2] | .path == "optim/w/exp_avg" and .update == 2'
}

@test "a row is found where it spans the pieces of work of several threads" {
	forge '
for shape in ([3, 3000001], [2, 4194304]):
    for step in (1, 2):
        data = bytearray(4 * math.prod(shape))
        for at in (shape[1], 2 * shape[1] - 1, 0) if step == 2 else ():
            data[4 * at : 4 * at + 4] = struct.pack("<f", 1)
        safetensors(f"rows-{shape[0]}/step-{step}/model.safetensors", {"w": T(shape, data=bytes(data))})'
	for rows in 2 3; do
		ckptfs timeline "rows-$rows" --all --json >rows.json
		# Row 1 has two of the three changes.
		json_has rows.json ".[1] | (pow(.row_movement / .movement; 2) - $rows * 2 / 3 | fabs) < 1e-5"
	done
}

@test "a damaged step and an unfinished one are reported and skipped" {
	walk
	mv run/step-80/.metadata run/step-80/.metadata.tmp
	exits 0 ckptfs timeline run
	says 'step-80 is skipped: .*not finished' 'healthy.* 7 steps'
	halve run/step-30/__1_0.distcp
	halve run/step-50/.metadata
	exits 1 ckptfs timeline run
	says 'step-30 is skipped: .*__1_0.distcp' 'step-50 is skipped' 'what could be read looks healthy.* 5 steps'
}

@test "a second look reads no tensor, and a new step only itself and its neighbour" {
	# Prints the steps whose shards were opened.
	opened() {
		strace -f -qq -e trace=openat -o trace "$CKPTFS" "$@" >table 2>/dev/null || (($? == 1))
		{ grep -o 'step-[0-9]*/__' trace || echo none; } | sort -u | tr -d /_ | xargs
	}
	export ASAN_OPTIONS=$ASAN_OPTIONS:detect_leaks=0 # The leak checker does not work under strace.
	walk 'if step == 47: w["layers.2.up.weight"][0] = 100'
	mv run/step-80 later
	equal "$(opened timeline run | wc -w)" 7
	mv table first
	equal "$(opened timeline run)" none
	cmp first table
	equal "$(opened timeline run 'model/layers.[02].up.weight')" none # These figures lie far apart in the index.
	equal "$(opened stats run)" none
	mv later run/step-80
	equal "$(opened timeline run)" "step-70 step-80"
	cp run/step-10/__* run/step-70/
	equal "$(opened timeline run)" "step-60 step-70 step-80"
	cmp <(ckptfs timeline run --all) <(ckptfs timeline run --all --state fresh)
}

@test "figures that have rotted in the index are read again" {
	walk
	ckptfs timeline run --all >first
	sqlite3 "$(ckptfs info --json run/step-30 | jq -r .index)" 'UPDATE memos SET bytes = zeroblob(length(bytes))'
	ckptfs timeline run --all | cmp - first
}

@test "steps with irregular names are ordered by their counts, and a copy is passed over" {
	walk
	mkdir -p top/checkpoints
	for pair in 10:loss=0.9 20:loss=0.5 30:best 40:loss=0.7; do mv "run/step-${pair%:*}" "top/checkpoints/${pair#*:}"; done
	ln -s loss=0.7 top/checkpoints/last
	exits 0 ckptfs timeline top model/layers.0.up.weight --all
	says 'last is skipped: .*same step as loss=0.7'
	equal "$(grep -v ^ckptfs: <<<"$output" | columns step | xargs)" "loss=0.9 loss=0.5 best loss=0.7"
}

@test "one checkpoint, a glob that matches nothing and a bad view are refused" {
	walk
	refused ckptfs timeline run/step-10
	says 'one checkpoint'
	refused ckptfs timeline run model/layers.0.up.wieght
	says 'nearest is model/layers.0.up.weight'
	refused ckptfs timeline run --as dtpye=bf16
	says 'nearest is dtype'
}

@test "--html writes one page in which names are data, and overwrites only such a page" {
	walk 'pass' 'constants=["</script><script>alert(1)</script>{{page.js}}"]'
	ckptfs timeline run --html page.html
	ckptfs timeline run --html page.html
	equal "$(grep -o '</\?script' page.html | wc -l)" 4
	silent sed -En '/https?:|src=|href=|url\(/p' page.html
	sed -n '/^<script id="data"/,/<\/script>/p' page.html | sed 's/^<script[^>]*>//; s/<\/script>$//' >data.json
	json_has data.json '.about | (.parameters[0] | startswith("</script>")) and (.columns | length) == 8 and (.losses | length) == 8'
	echo precious >notes.html
	refused ckptfs timeline run --html notes.html
	equal "$(<notes.html)" precious
	refused ckptfs timeline run --html run/step-30/page.html
	says 'inside the checkpoint'
	refused ckptfs stats run/step-30 --html run/step-30/page.html
	refused ckptfs timeline run --html absent/page.html
	ckptfs stats run/step-30 --html page.html
	grep -q '"columns": *\["weight", *"exp_avg", *"exp_avg_sq"\]' page.html
}

@test "check and stats of a run have a step column, and check ends with the last good step" {
	walk 'if step == 65: w["layers.1.up.weight"][0] = nan'
	halve run/step-20/.metadata
	mkdir run/step-90
	exits 1 ckptfs check run
	equal "$(tail -n 1 <<<"$output")" "ckptfs: last good step: step-60"
	equal "$(sed '$d' <<<"$output" | columns step severity | xargs)" "step-20 error step-70 error step-80 error step-90 note"
	refused ckptfs stats run model/layers.1.up.weight --sort nan --top 3
	says '^ckptfs: step-20: '
	equal "$(grep -v ^ckptfs: <<<"$output" | columns step nan | xargs)" "step-70 1 step-80 1 step-10 0"
}

@test "a finished run is its one checkpoint to check and stats, unless --all-steps is given" {
	walk 'if step == 75: w["layers.1.up.weight"][0] = nan'
	forge 'safetensors("run/model.safetensors", {"final": T([2])})'
	exits 0 ckptfs check run
	equal "$(ckptfs stats run | columns path)" model/final
	exits 1 ckptfs check run --all-steps
	says 'last good step: step-70'
	equal "$(ckptfs stats run --all-steps model/layers.0.up.weight | columns step | xargs)" "$(echo step-{1..8}0)"
	equal "$(first_row step)" step-80
}
