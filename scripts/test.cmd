@echo off
rem Usage: scripts\test [PYTEST ARGUMENT...]
rem Runs the tests from the root of the checkout, after installing what they need into .venv.
rem With no arguments it runs them all, in two processes.
setlocal
cd /d "%~dp0.."
python scripts\setup test
if errorlevel 1 exit /b 1
set PYTHONUTF8=1
set usual=
if "%~1"=="" set usual=--quiet --numprocesses=2 --dist=loadfile --durations=15
.venv\Scripts\python -m pytest %usual% %*
