<?xml version='1.0' encoding='UTF-8'?>
<testsuite name="paddle_cases.test_precision.TestPrecision" tests="3" time="0.000" failures="0" errors="0" skipped="3">
		<properties>
			<property name="sameloss" value="0.1.0" />
			<property name="python" value="3.11.7" />
			<property name="platform" value="Linux x86_64" />
			<property name="paddle" value="3.3.1" />
			<property name="launcher" value="fork" />
			<property name="seed" value="default" />
			<property name="device" value="none" />
			<property name="transport" value="none" />
		</properties>
		<testcase classname="paddle_cases.test_precision.TestPrecision" name="test_bf16" time="0.000">
			<skipped message="bf16 needs a GPU: Paddle has no CPU kernel of matmul or adamw for that type" />
			<system-out>skip: bf16 needs a GPU: Paddle has no CPU kernel of matmul or adamw for that type</system-out>
		</testcase>
		<testcase classname="paddle_cases.test_precision.TestPrecision" name="test_bf16_pipeline" time="0.000">
			<skipped message="bf16 needs a GPU: Paddle has no CPU kernel of matmul or adamw for that type" />
			<system-out>skip: bf16 needs a GPU: Paddle has no CPU kernel of matmul or adamw for that type</system-out>
		</testcase>
		<testcase classname="paddle_cases.test_precision.TestPrecision" name="test_bf16_roundtrip_with_recompute" time="0.000">
			<skipped message="bf16 needs a GPU: Paddle has no CPU kernel of matmul or adamw for that type" />
			<system-out>skip: bf16 needs a GPU: Paddle has no CPU kernel of matmul or adamw for that type</system-out>
		</testcase>
	</testsuite>
